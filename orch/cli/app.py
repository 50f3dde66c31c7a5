"""The `orch` command."""

import io
import sys
from typing import Annotated, Any

import typer

import orch
from orch.cli import (
    check,
    compare,
    doctor,
    history,
    imports,
    plan,
    prune,
    queue,
    report,
    service,
    sql,
    submit,
    tracing,
    tune,
)
from orch.cli.common import with_globals
from orch.cli.password import hide_password

_STYLE: dict[str, Any] = {
    "no_args_is_help": True,
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 110},
}
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, **_STYLE)
plan_app = typer.Typer(**_STYLE)
import_app = typer.Typer(**_STYLE)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"orch {orch.__version__}")
        raise typer.Exit


@app.callback()
@with_globals
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print orch's version.")
    ] = False,
) -> None:
    """Check, run and remember GPU collective plans.

    \b
    Examples:
      orch plan new allreduce --gpus 16 -o plan.json
      orch check plan.json
      orch submit plan.json --gpus 16
      orch show last
    """


@plan_app.callback()
@with_globals
def plan_root() -> None:
    """Write, describe and convert plans."""


@import_app.callback()
@with_globals
def import_root() -> None:
    """Store another tool's results as a run."""


for command in (
    submit.submit,
    check.check,
    history.runs,
    history.show,
    submit.rerun,
    compare.compare,
    report.report,
    sql.sql,
    prune.prune,
    tune.tune,
    tune.best,
    tracing.trace,
    tracing.explain,
    service.up,
    service.down,
    service.status,
    queue.wait,
    queue.cancel,
    queue.logs,
    doctor.doctor,
):
    app.command()(with_globals(command))
for plan_command in (plan.new, plan.algos, plan.show, plan.convert):
    plan_app.command()(with_globals(plan_command))
import_app.command()(with_globals(imports.npkit))
import_app.command("nccl-tests")(with_globals(imports.nccl_tests))
app.add_typer(plan_app, name="plan")
app.add_typer(import_app, name="import")


def main() -> None:
    hide_password()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="orch")
