"""The commands that run plans."""

import signal
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli.common import Json, PlanPaths, RunReference, for_each, options
from orch.errors import UsageError
from orch.sizes import parse_size, size_sweep

if TYPE_CHECKING:
    from orch.plans.ir import Plan
    from orch.records import Settings

Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="T", help="A name for the run. Repeatable.")]


def requested_sizes(sizes: list[str] | None, first: str | None, last: str | None, factor: float | None) -> list[int]:
    listed = [parse_size(size) for size in sizes or ()]
    if factor is not None and not (first or last):
        raise UsageError("-f is the step of a sweep. Give its ends too, as in -b 1K -e 1G.")
    if not (first or last):
        return listed
    end = parse_size(last or first or "")
    return listed + size_sweep(parse_size(first) if first else min(1024, end), end, 2 if factor is None else factor)


def submit(
    plans: PlanPaths,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="The plan's rank count, as a safeguard.")] = None,
    size: Annotated[list[str] | None, typer.Option(metavar="S", help="A message size, such as 1M. Repeatable.")] = None,
    minbytes: Annotated[str | None, typer.Option("-b", "--minbytes", metavar="S", help="A sweep's first size.")] = None,
    maxbytes: Annotated[str | None, typer.Option("-e", "--maxbytes", metavar="S", help="A sweep's last size.")] = None,
    stepfactor: Annotated[
        float | None, typer.Option("-f", "--stepfactor", metavar="F", help="A sweep's factor. Default: 2.")
    ] = None,
    dtype: Annotated[
        str, typer.Option(metavar="TYPE", help="float16, bfloat16, float32, int32 or uint32.")
    ] = "float16",
    iters: Annotated[int | None, typer.Option(metavar="N", help="Timed launches a size. Default: by its time.")] = None,
    warmup: Annotated[int | None, typer.Option(metavar="N", help="Launches before the timing.")] = None,
    backend: Annotated[str, typer.Option(metavar="NAME", help="auto, cuda or cpu.")] = "auto",
    share: Annotated[bool, typer.Option("--share", help="Let ranks share GPUs if there are too few.")] = False,
    exclusive: Annotated[bool, typer.Option("--exclusive", help="Refuse unless each rank gets a GPU.")] = False,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="Spread the ranks over exactly N nodes.")] = None,
    on: Annotated[list[str] | None, typer.Option(metavar="HOST", help="Use only these hosts. Repeatable.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="HOST", help="Avoid this host. Repeatable.")] = None,
    threads: Annotated[int | None, typer.Option(metavar="T", help="Threads a block. Default: the plan's.")] = None,
    split: Annotated[int, typer.Option(metavar="K", help="Run each of the plan's blocks as K blocks.")] = 1,
    packet: Annotated[str, typer.Option(metavar="TYPE", help="ll16 or ll8.")] = "ll16",
    tag: Tags = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Skip the static checker, not the data check.")] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="Fail after S seconds of running, or of waiting for GPUs.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Check, run, time and store plans.

    \b
    Examples:
      orch submit examples/allreduce_direct_n16.json --gpus 16
      orch submit plan.json -b 1K -e 1G --dtype bfloat16 --tag baseline
      orch submit a.json b.json --size 1M --address 10.0.0.1:6379 --json
    """
    from orch.orchestrator.request import make_settings, require_ranks
    from orch.plans.loader import load

    settings = make_settings(
        requested_sizes(size, minbytes, maxbytes, stepfactor),
        dtype=dtype,
        iters=iters,
        warmup=warmup,
        backend=backend,
        share=share,
        exclusive=exclusive,
        nodes=nodes,
        on=on,
        exclude=exclude,
        threads=threads,
        split=split,
        packet=packet,
        check=not no_check,
        timeout=timeout,
    )

    def read(path: str) -> "Plan":
        plan = load(path)
        require_ranks(plan, gpus)
        return plan

    return _run_all(plans, read, settings, tag or [], as_json)


def rerun(run: RunReference, tag: Tags = None, as_json: Json = False) -> int:
    """Run a stored run's plan again with the same settings. The plan's file is not needed.

    \b
    Example:
      orch rerun last --tag new-driver
    """
    from orch.db.database import Database
    from orch.db.history import find_run, plan_source
    from orch.plans.loader import parse_plan

    database = Database(options.db)
    earlier = find_run(database, run)
    source = plan_source(database, earlier.plan_digest)
    return _run_all([earlier.plan_path], lambda path: parse_plan(source, path), earlier.settings, tag or [], as_json)


def _run_all(
    paths: Sequence[str], read: Callable[[str], "Plan"], settings: "Settings", tags: list[str], as_json: bool
) -> int:
    from orch.cli.progress import TerminalWatcher
    from orch.db.database import Database
    from orch.orchestrator.cluster import Cluster
    from orch.orchestrator.request import check_tags
    from orch.orchestrator.runner import execute_run

    check_tags(tags)
    # A scheduler's SIGTERM or a closed terminal cancels a run as Ctrl-C does.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is not signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    with Cluster(options.address) as cluster, closing(TerminalWatcher(as_json)) as watcher:

        def run_one(path: str) -> int:
            run = execute_run(read(path), settings, tags, Database(options.db), cluster, watcher)
            return int(run.state != "succeeded")

        return for_each(paths, run_one)
