"""The command that writes an HTML report."""

from typing import Annotated

import typer

from orch.cli.common import RunReferences, options
from orch.cli.output import notice
from orch.files import write_file


def report(
    runs: RunReferences,
    output: Annotated[str, typer.Option("-o", "--output", metavar="FILE", help="The HTML file to write.")],
) -> None:
    """Write runs as one HTML file, with charts, that works offline.

    \b
    Example:
      orch report baseline last -o report.html
    """
    from orch.analysis.report.page import render_report
    from orch.db.database import Database
    from orch.db.history import find_run

    database = Database(options.db)
    found = {run.id: run for run in (find_run(database, reference) for reference in runs)}
    write_file(output, render_report(database, list(found.values())))
    if not options.quiet:
        notice(f"Wrote {output}.")
