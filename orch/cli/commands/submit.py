"""The commands that run plans."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli.common import Json, PlanPaths, RunReference, cancel_on_termination, for_each, options
from orch.cli.run_options import Detach, Gpus, RunOptions, Tags
from orch.errors import UsageError

if TYPE_CHECKING:
    from orch.plans.ir import Plan
    from orch.records import Settings


def submit(
    plans: PlanPaths,
    shared: RunOptions,
    gpus: Gpus = None,
    threads: Annotated[int | None, typer.Option(metavar="T", help="Threads a block. Default: the plan's.")] = None,
    split: Annotated[int, typer.Option(metavar="K", help="Run each of the plan's blocks as K blocks.")] = 1,
    packet: Annotated[str, typer.Option(metavar="TYPE", help="ll16 or ll8.")] = "ll16",
    tuned: Annotated[bool, typer.Option("--tuned", help="Use the settings that 'orch tune' found best.")] = False,
    baseline: Annotated[str | None, typer.Option(metavar="nccl", help="Also time NCCL's own collective.")] = None,
    min_busbw: Annotated[float | None, typer.Option(metavar="GBPS", help="Fail if the peak is under this.")] = None,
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
    detach: Detach = False,
    as_json: Json = False,
) -> int:
    """Check, run, time and store plans.

    \b
    Examples:
      orch submit examples/allreduce_direct_n16.json --gpus 16
      orch submit plan.json -b 1K -e 1G --dtype bfloat16 --tag baseline
      orch submit a.json b.json --size 1M --address auto --json
      orch submit plan.json --detach --priority 5 --retries 2
    """
    from orch.orchestrator.work.sweep import require_ranks
    from orch.plans.formats.loader import load

    settings = shared.settings(
        threads=threads,
        split=split,
        packet=packet,
        tuned=tuned,
        baseline=baseline,
        min_busbw=min_busbw,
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

    return _run_all(plans, read, settings, tag or [], detach, as_json)


def rerun(run: RunReference, tag: Tags = None, detach: Detach = False, as_json: Json = False) -> int:
    """Run a stored run's plan again with the same settings. The plan's file is not needed.

    \b
    Example:
      orch rerun last --tag new-driver
    """
    from orch.db.database import Database
    from orch.db.history import find_run, plan_source
    from orch.plans.formats.loader import parse_plan

    database = Database(options.db)
    earlier = find_run(database, run)
    if earlier.kind == "search":
        raise UsageError(f"Run {earlier.id} was a search. Run its 'orch tune' command again, which resumes it.")
    if earlier.kind == "import":
        raise UsageError(f"Run {earlier.id} was imported, so there is no plan to run. Submit the plan's file.")
    source = plan_source(database, earlier.plan_digest)
    return _run_all(
        [earlier.plan_path], lambda path: parse_plan(source, path), earlier.settings, tag or [], detach, as_json
    )


def _run_all(
    paths: Sequence[str],
    read: Callable[[str], "Plan"],
    settings: "Settings",
    tags: list[str],
    detach: bool,
    as_json: bool,
) -> int:
    from orch.cli.views.progress import TerminalWatcher
    from orch.options import check_tags
    from orch.orchestrator.submitter import Desk

    check_tags(tags)
    cancel_on_termination()
    with closing(TerminalWatcher(as_json)) as watcher, Desk(options.db, options.address, detach, watcher) as desk:
        queued: list[int] = []

        def collect(run_id: int) -> int:
            return int(desk.collect(run_id).state in ("failed", "cancelled"))

        def submit_one(path: str) -> int:
            run_id = desk.submit(read(path), settings, tags)
            if not desk.queues:
                return collect(run_id)
            queued.append(run_id)  # all are queued before any is followed, so that they can run side by side
            return 0

        return max(for_each(paths, submit_one), for_each(queued, collect))
