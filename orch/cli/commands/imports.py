"""The commands that store other tools' results as runs."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli.common import Json, for_each, options
from orch.cli.run_options import Tags
from orch.cli.views.run import RunPrinter
from orch.errors import UsageError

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
    files: Annotated[list[str], typer.Argument(metavar="FILE_OR_FOLDER...", help="Logs, or the JSON that -J writes.")],
    collective: Annotated[str | None, typer.Option(metavar="C", help="For tests that do not state theirs.")] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="The rank count, for tests that list none.")] = None,
    date: Annotated[str | None, typer.Option(metavar="D", help="When they ran. Default: as the file says.")] = None,
    tag: Tags = None,
    as_json: Json = False,
) -> int:
    """Store each test in nccl-tests' output as a run. A test that is already stored adds nothing.

    \b
    Examples:
      orch import nccl-tests all_reduce.log --tag nccl
      orch import nccl-tests pairs/ --date 2026-01-31 --tag acceptance
    """
    from orch.cli.views.importing import ImportPrinter
    from orch.db.database import Database
    from orch.db.filters import parse_moment
    from orch.db.history import read_runs
    from orch.db.importing import EarlierImports
    from orch.importers.nccl_tests.identity import Given
    from orch.importers.nccl_tests.importing import NoTestError, date_in, files_in, read_tests, store_test
    from orch.settings import check_tags

    check_tags(tag or [])
    given, measured_at = Given(collective, gpus).checked(), None if date is None else parse_moment(date)
    database, paths = Database(options.db), list[str]()
    earlier = EarlierImports(database)
    status = for_each(files, lambda path: paths.extend(files_in(path) if os.path.isdir(path) else [path]))  # noqa: PTH112
    printer = ImportPrinter(len(paths))

    def import_test(origin: str, test: "PrintedTest") -> None:
        stored = store_test(database, test, origin, given, tag or [], measured_at, earlier)
        printer.note(origin, stored, is_dated=bool(measured_at or date_in(test)))

    def import_file(path: str) -> int:
        printer.advance()
        try:
            tests, origin = read_tests(path)
        except NoTestError:
            if path in files:
                raise
            printer.passed_over += 1  # a folder holds other things too
            return 0
        return for_each(tests, partial(import_test, origin))

    status = max(status, for_each(paths, import_file))
    if not (printer.stored or status):
        raise UsageError(f"{files[0]} holds no output of nccl-tests. Give the folder that has the logs.")
    by_id = {run.id: run for run in read_runs(database, sorted({each.run_id for _, each in printer.stored})[::-1])}
    printer.finish(by_id, as_json)
    return status
