"""The commands that read stored runs."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli.common import Csv, Json, RunReference, options, require_one_format
from orch.cli.output import notice, print_csv, print_json, print_table
from orch.cli.views.run import print_run
from orch.phrases import figure
from orch.records import Run

if TYPE_CHECKING:
    from orch.db.filters import Filters

_COLUMNS = ("id", "state", "plan", "digest", "collective", "ranks", "backend", "gpus", "sizes")


@dataclass
class FilterOptions:
    plan: Annotated[str | None, typer.Option(metavar="NAME", help="A plan's name, or the start of its digest.")] = None
    collective: Annotated[str | None, typer.Option(metavar="NAME", help="Such as allreduce.")] = None
    ranks: Annotated[int | None, typer.Option("--ranks", "--gpus", metavar="N", help="The plan's rank count.")] = None
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="cuda, cpu, nccl-tests or npkit.")] = None
    gpu: Annotated[
        str | None, typer.Option("--gpu", "--gpu-model", metavar="MODEL", help="Part of a GPU's name, such as H100.")
    ] = None
    host: Annotated[str | None, typer.Option(metavar="NAME", help="A host that took part.")] = None
    state: Annotated[str | None, typer.Option(metavar="NAME", help="Such as failed.")] = None
    tag: Annotated[str | None, typer.Option(metavar="T", help="A tag given to submit.")] = None
    since: Annotated[str | None, typer.Option(metavar="TIME", help="An age such as 7d, or a date.")] = None
    until: Annotated[
        str | None, typer.Option("--until", "--older-than", metavar="TIME", help="Before this age or date.")
    ] = None

    def filters(self) -> "Filters":
        from orch.db.filters import Filters

        return Filters(**vars(self))


def _row(run: Run) -> list[object]:
    return [
        *(run.id, run.state, run.plan, run.plan_digest[:8], run.collective, run.ranks, run.backend, run.gpus_used),
        *(
            len({result.size_bytes for result in run.results}),
            None if run.backend == "cpu" else figure(run.peak_busbw_gbps),
        ),
        *(f"{run.created_at.astimezone():%Y-%m-%d %H:%M}", ",".join(run.tags)),
    ]


def print_run_table(found: Iterable[Run]) -> int:
    """Returns how many there were."""
    if rows := list(map(_row, found)):
        print_table([*_COLUMNS, "peak busbw (GB/s)", "started", "tags"], rows, align="><<<<><>>>")
    return len(rows)


def runs(
    chosen: FilterOptions,
    limit: Annotated[int, typer.Option(metavar="N", help="Show the newest N, or all with 0.")] = 50,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List stored runs, newest first.

    \b
    Examples:
      orch runs
      orch runs --collective allreduce --gpu H100 --since 7d --json
    """
    from orch.db.database import Database
    from orch.db.history import select_runs

    require_one_format(as_json, as_csv)
    found = select_runs(Database(options.db), chosen.filters().conditions(), limit + 1 if limit > 0 else limit or None)
    shown = islice(found, min(limit, sys.maxsize) if limit > 0 else None)
    if as_json:
        for run in shown:
            print_json(run)
    elif as_csv:
        print_csv([*_COLUMNS, "peak_busbw_gbps", "started", "tags"], map(_row, shown))
    elif not print_run_table(shown):
        notice("No runs match. 'orch submit PLAN' starts one.")
    if next(found, None) and not options.quiet:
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
