"""The commands that read stored runs."""

from typing import Annotated

import typer

from orch.cli.common import Csv, Json, RunReference, options
from orch.cli.output import notice, print_csv, print_json, print_table
from orch.cli.run_view import figure, peak_busbw, print_run
from orch.errors import UsageError


def runs(
    plan: Annotated[str | None, typer.Option(metavar="NAME", help="A plan's name, or the start of its digest.")] = None,
    collective: Annotated[str | None, typer.Option(metavar="NAME", help="Such as allreduce.")] = None,
    ranks: Annotated[int | None, typer.Option("--ranks", "--gpus", metavar="N", help="The plan's rank count.")] = None,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="cuda or cpu.")] = None,
    state: Annotated[str | None, typer.Option(metavar="NAME", help="Such as failed.")] = None,
    tag: Annotated[str | None, typer.Option(metavar="T", help="A tag given to submit.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="Show the newest N, or all with 0.")] = 50,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List stored runs, newest first.

    \b
    Examples:
      orch runs
      orch runs --collective allreduce --state succeeded --json
    """
    from orch.db import history

    if as_json and as_csv:
        raise UsageError("--json and --csv contradict each other. Leave one out.")
    found = history.runs(
        plan=plan,
        collective=collective,
        ranks=ranks,
        backend=backend,
        state=state,
        tag=tag,
        limit=limit + 1 if limit > 0 else limit or None,
        db=options.db,
    )
    shown = found[: limit or None]
    header = ["id", "state", "plan", "digest", "collective", "ranks", "backend", "gpus", "sizes", "peak_busbw_gbps"]
    rows = [
        [
            *(run.id, run.state, run.plan, run.plan_digest[:8], run.collective, run.ranks, run.backend),
            *(run.gpus_used, len(run.results), None if run.backend == "cpu" else figure(peak_busbw(run))),
            *(f"{run.created_at.astimezone():%Y-%m-%d %H:%M}", ",".join(run.tags)),
        ]
        for run in shown
    ]
    if as_json:
        for run in shown:
            print_json(run)
    elif as_csv:
        print_csv([*header, "started", "tags"], rows)
    elif rows:
        print_table([*header[:-1], "peak busbw (GB/s)", "started", "tags"], rows, align="><<<<><>>>")
    else:
        notice("No runs match. 'orch submit PLAN' starts one.")
    if len(found) > len(shown) and not options.quiet:
        notice(f"These are the newest {limit}. --limit 0 shows all.")


def show(
    run: RunReference,
    ranks: Annotated[bool, typer.Option("--ranks", help="Add each rank's node, GPU and time.")] = False,
    as_json: Json = False,
) -> None:
    """Print a stored run.

    \b
    Examples:
      orch show last
      orch show 12 --ranks
    """
    from orch.db.database import Database
    from orch.db.history import find_run

    found = find_run(Database(options.db), run)
    if as_json:
        print_json(found)
    else:
        print_run(found, details=True, ranks=ranks)
