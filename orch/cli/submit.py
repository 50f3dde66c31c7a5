"""The commands that run plans."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli import run_options as shared
from orch.cli.common import Json, PlanPaths, RunReference, cancel_on_termination, for_each, options
from orch.errors import UsageError
from orch.words import IMPORTED_NPKIT

if TYPE_CHECKING:
    from orch.plans.ir import Plan
    from orch.records import Settings

Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="T", help="A name for the run. Repeatable.")]


def submit(
    plans: PlanPaths,
    gpus: shared.Gpus = None,
    size: shared.Sizes = None,
    first: shared.First = None,
    last: shared.Last = None,
    factor: shared.Factor = None,
    dtype: shared.Dtype = "float16",
    iters: shared.Iters = None,
    warmup: shared.Warmup = None,
    backend: shared.Backend = "auto",
    share: shared.Share = False,
    exclusive: shared.Exclusive = False,
    nodes: shared.Nodes = None,
    on: shared.On = None,
    exclude: shared.Exclude = None,
    threads: Annotated[int | None, typer.Option(metavar="T", help="Threads a block. Default: the plan's.")] = None,
    split: Annotated[int, typer.Option(metavar="K", help="Run each of the plan's blocks as K blocks.")] = 1,
    packet: Annotated[str, typer.Option(metavar="TYPE", help="ll16 or ll8.")] = "ll16",
    tuned: Annotated[bool, typer.Option("--tuned", help="Use the settings that 'orch tune' found best.")] = False,
    baseline: Annotated[str | None, typer.Option(metavar="nccl", help="Also time NCCL's own collective.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Record when each op runs, for trace and explain.")] = False,
    nvtx: Annotated[bool, typer.Option("--nvtx", help="Mark the agents' phases as NVTX ranges.")] = False,
    nsys: Annotated[
        str | None, typer.Option(metavar="DIR", help="Run agents under Nsight Systems, writing here.")
    ] = None,
    callback: Annotated[
        list[str] | None, typer.Option(metavar="MODULE:FUNCTION", help="Call this in each agent, on every event.")
    ] = None,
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
      orch submit a.json b.json --size 1M --address auto --json
    """
    from orch.options import make_settings
    from orch.orchestrator.request import require_ranks
    from orch.plans.loader import load

    settings = make_settings(
        shared.requested_sizes(size, first, last, factor),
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
        tuned=tuned,
        baseline=baseline,
        trace=trace,
        nvtx=nvtx,
        nsys=nsys,
        callbacks=callback,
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
    if earlier.backend == IMPORTED_NPKIT:
        raise UsageError(f"Run {earlier.id} was imported, so there is no plan to run. Submit the plan's file.")
    source = plan_source(database, earlier.plan_digest)
    return _run_all([earlier.plan_path], lambda path: parse_plan(source, path), earlier.settings, tag or [], as_json)


def _run_all(
    paths: Sequence[str], read: Callable[[str], "Plan"], settings: "Settings", tags: list[str], as_json: bool
) -> int:
    from orch.cli.progress import TerminalWatcher
    from orch.db.database import Database
    from orch.options import check_tags
    from orch.orchestrator.cluster import Cluster
    from orch.orchestrator.runner import execute_run

    check_tags(tags)
    cancel_on_termination()
    with Cluster(options.address) as cluster, closing(TerminalWatcher(as_json)) as watcher:

        def run_one(path: str) -> int:
            run = execute_run(read(path), settings, tags, Database(options.db), cluster, watcher)
            return int(run.state != "succeeded")

        return for_each(paths, run_one)
