"""The commands that store other tools' results as runs."""

from pathlib import Path
from typing import Annotated

import typer

from orch.cli.common import Json, options
from orch.cli.run_options import Tags
from orch.cli.run_view import RunPrinter


def npkit(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that NPKit wrote.")],
    header: Annotated[Path | None, typer.Option(metavar="FILE", help="Your npkit_event.hpp, for its numbers.")] = None,
    tag: Tags = None,
    as_json: Json = False,
) -> None:
    """Store an NPKit dump as a run, for trace and explain.

    \b
    Example:
      orch import npkit ./npkit_dump --header mscclpp/include/mscclpp/npkit/npkit_event.hpp
    """
    from orch.analysis.npkit_import import import_npkit
    from orch.db.database import Database
    from orch.options import check_tags

    check_tags(tag or [])
    RunPrinter(as_json).print(import_npkit(folder, header, tag or [], Database(options.db)))
