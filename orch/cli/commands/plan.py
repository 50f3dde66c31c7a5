"""The commands that write and describe plans."""

import logging
from typing import Annotated

import typer

from orch.cli.common import Csv, Json, options
from orch.cli.output import notice, print_csv, print_json, print_table
from orch.errors import UsageError
from orch.files import write_file

PlanPath = Annotated[str, typer.Argument(metavar="PLAN", help="An MSCCL++ JSON plan, of either dialect.")]
Output = Annotated[str, typer.Option("-o", "--output", metavar="FILE", help="The file to write.")]


def new(
    collective: Annotated[
        str, typer.Argument(metavar="COLLECTIVE", help="allreduce, allgather, reducescatter, alltoall or sendrecv.")
    ],
    gpus: Annotated[int, typer.Option(metavar="N", help="The number of ranks, from 2 to 64.")],
    output: Output,
    algo: Annotated[str | None, typer.Option(metavar="A", help="One of 'orch plan algos'. Default: direct.")] = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="The nodes of a hierarchical allreduce.")] = None,
) -> None:
    """Write a built-in algorithm as a v2 plan.

    \b
    Examples:
      orch plan new allreduce --gpus 8 --algo twoshot -o plan.json
      orch plan new allreduce --gpus 16 --nodes 2 -o plan.json
    """
    from orch.plans.algorithms import new_plan

    plan = new_plan(collective, gpus, algo, nodes)
    _write(output, plan.source, plan.name)


def algos(as_json: Json = False, as_csv: Csv = False) -> None:
    """List the built-in algorithms.

    \b
    Example:
      orch plan algos
    """
    from orch.plans.algorithms import ALGORITHMS

    header = ["collective", "algo", "summary"]
    rows = [(algorithm.collective, algorithm.name, algorithm.summary) for algorithm in ALGORITHMS]
    if as_json:
        for row in rows:
            print_json(dict(zip(header, row, strict=True)))
    else:
        (print_csv if as_csv else print_table)(header, rows)


def show(
    path: PlanPath,
    rank: Annotated[int, typer.Option(metavar="R", help="The rank whose ops are listed.")] = 0,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="Also draw the schedule, as an SVG.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Summarise a plan: its sizes, scratch, traffic and ops.

    \b
    Examples:
      orch plan show plan.json --rank 3
      orch plan show plan.json -o schedule.svg
    """
    from orch.analysis.plan_summary import summarise
    from orch.analysis.schedule_drawing import draw_schedule
    from orch.cli.views.plan import print_summary
    from orch.plans.formats.loader import load

    if output and not output.lower().endswith(".svg"):
        raise UsageError(f"{output}: the schedule is drawn as an SVG. Give a name that ends in .svg.")
    plan = load(path)
    summary = summarise(plan, rank)
    (print_json if as_json else print_summary)(summary)
    if output:
        _write(output, draw_schedule(plan), "the schedule")


def convert(path: PlanPath, output: Output) -> None:
    """Write a plan of either dialect as v2, as current MSCCL++ reads it.

    \b
    Example:
      orch plan convert old.json -o new.json
    """
    from orch.plans.checker.findings import Findings
    from orch.plans.checker.upstream import report_upstream_differences
    from orch.plans.formats.loader import load, parse_plan
    from orch.plans.formats.v2_writer import write_v2

    converted = parse_plan(write_v2(load(path)), output)
    _write(output, converted.source, converted.name)
    findings = Findings()
    report_upstream_differences(converted, None, findings)
    for finding in findings.listed():
        logging.getLogger("orch").warning("warning: %s: %s", finding.kind, finding.message.replace("\n", " "))


def _write(path: str, content: bytes, what: str) -> None:
    write_file(path, content)
    if not options.quiet:
        notice(f"Wrote {what} to {path}.")
