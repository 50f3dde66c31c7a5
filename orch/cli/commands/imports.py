"""The commands that store other tools' results as runs."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli.commands.history import print_run_table
from orch.cli.common import Json, for_each, options
from orch.cli.output import notice, print_json
from orch.cli.run_options import Tags
from orch.cli.views.run import RunPrinter
from orch.records import Run

if TYPE_CHECKING:
    from orch.importers.nccl_tests.printed import PrintedTest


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
    from orch.db.database import Database
    from orch.importers.npkit.importing import import_npkit
    from orch.settings import check_tags

    check_tags(tag or [])
    RunPrinter(as_json).print(import_npkit(folder, header, tag or [], Database(options.db)))


def nccl_tests(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Logs, or the JSON that -J writes.")],
    collective: Annotated[str | None, typer.Option(metavar="C", help="For tests that do not state theirs.")] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="The rank count, for tests that list none.")] = None,
    tag: Tags = None,
    as_json: Json = False,
) -> int:
    """Store each test in nccl-tests' output as a run. A test that is already stored adds nothing.

    \b
    Example:
      orch import nccl-tests all_reduce.log --tag nccl
    """
    from orch.db.database import Database
    from orch.db.history import find_run
    from orch.importers.nccl_tests.importing import Given, read_tests, store_test
    from orch.settings import check_tags

    check_tags(tag or [])
    given, database = Given(collective, gpus).checked(), Database(options.db)
    stored: list[Run] = []

    def import_test(origin: str, test: "PrintedTest") -> None:
        run_id, is_new = store_test(database, test, origin, given, tag or [])
        stored.append(run := find_run(database, run_id))
        remarks = [*run.notes, *([run.error] if run.error else [])] if is_new else ["It was imported before."]
        for remark in () if options.quiet else remarks:
            notice(f"{origin}: run {run.id}: {remark}")

    def import_file(path: str) -> int:
        tests, origin = read_tests(path)
        return for_each(tests, partial(import_test, origin))

    status = for_each(files, import_file)
    if as_json:
        for run in stored:
            print_json(run)
    else:
        print_run_table(stored)
    return status
