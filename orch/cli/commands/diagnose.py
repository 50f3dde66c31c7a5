"""The commands that name a bad node or link."""

import re
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from orch.cli.common import Json, cancel_on_termination, options
from orch.cli.filter_options import Filtered
from orch.cli.output import notice
from orch.cli.plan_options import SurveyChoices
from orch.cli.run_options import Detach, SurveySettings, Tags
from orch.errors import UsageError
from orch.files import write_file
from orch.settings import check_tags

if TYPE_CHECKING:
    from orch.db.filters import Filters

Tolerance = Annotated[
    str | None, typer.Option(metavar="P%", help="How far under normal is slow. Default: 20%, or 40% on the CPU.")
]
Page = Annotated[str | None, typer.Option("-o", "--output", metavar="FILE", help="Also write heat maps, as HTML.")]


def diagnose(chosen: Filtered, tolerance: Tolerance = None, output: Page = None, as_json: Json = False) -> int:
    """Name the slow or failing nodes and links in stored runs. Exits with 1 if there is a suspect.

    \b
    Examples:
      orch diagnose --tag acceptance -o pairs.html
      orch diagnose --since 1d --collective alltoall --json
    """
    return _diagnose(chosen.filters(), _parse_tolerance(tolerance), output, as_json)


def survey(
    choices: SurveyChoices,
    settings: SurveySettings,
    plan: Annotated[
        str | None, typer.Argument(metavar="[PLAN]", help="As for submit. Default: nccl:alltoall, or alltoall on CPUs.")
    ] = None,
    width: Annotated[str, typer.Option(metavar="N,M", help="GPUs a node. Default: 1, and all.")] = "",
    quick: Annotated[bool, typer.Option("--quick", help="Take two rounds, in place of every pair.")] = False,
    tolerance: Tolerance = None,
    output: Page = None,
    tag: Tags = None,
    detach: Detach = False,
    as_json: Json = False,
) -> int:
    """Test each node alone and with each other one, and name what is bad. Exits with 1 if there is a suspect.

    \b
    Examples:
      orch survey --address auto --tag acceptance
      orch survey nccl:allreduce --quick --width 8 -b 64M -e 1G --exclude login
    """
    cancel_on_termination()
    from orch.cli.views.progress import SurveyWatcher
    from orch.db.filters import Filters
    from orch.orchestrator.submitter import Submitter
    from orch.orchestrator.work.survey import make_survey, survey_tag

    if not re.fullmatch(r"( *[1-9]\d{0,2} *(,|$))*", width):
        raise UsageError(f"--width is {width!r}. Give numbers of GPUs a node, such as 1,8.")
    if detach and output:
        raise UsageError("--detach returns before there is a result for -o. Use 'orch diagnose -o' afterwards.")
    check_tags(tag or [])
    allowed = _parse_tolerance(tolerance)
    work = make_survey(plan, choices, settings, sorted(set(map(int, re.findall(r"\d+", width)))), quick, allowed)
    with (
        closing(SurveyWatcher(as_json)) as watcher,
        Submitter(options.db, options.address, detach, watcher) as submitter,
    ):
        run = submitter.collect(submitter.submit(work, tag or []))
    if run.state != "succeeded":
        return int(run.state in ("failed", "cancelled"))
    return _diagnose(Filters(tag=survey_tag(run.id)), allowed, output, as_json)


def _parse_tolerance(text: str | None) -> float | None:
    from orch.analysis.comparison import parse_tolerance

    if (tolerance := None if text is None else parse_tolerance(text)) is not None and not 0 < tolerance < 1:
        raise UsageError(f"The tolerance is {text!r}. Give one between 0% and 100%.")
    return tolerance


def _diagnose(filters: "Filters", tolerance: float | None, output: str | None, as_json: bool) -> int:
    from orch.analysis.diagnosis.verdict import diagnose_runs
    from orch.cli.views.diagnosis import print_diagnosis
    from orch.db.database import Database
    from orch.db.history import select_ids

    database = Database(options.db)
    if not (ids := select_ids(database, filters, None)):
        raise UsageError("No runs match. 'orch survey' makes some, and 'orch import nccl-tests' reads logs.")
    findings = diagnose_runs(database, ids, tolerance)
    print_diagnosis(findings, as_json)
    if output:
        from orch.analysis.report.rendering import render_diagnosis

        write_file(output, render_diagnosis(findings))
        if not options.quiet:
            notice(f"Wrote {output}.")
    return int(bool(findings.diagnosis.suspects))
