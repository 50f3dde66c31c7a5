"""The commands that write and describe plans."""

from typing import Annotated

import typer

from orch.cli.common import Csv, Json, options
from orch.cli.output import notice, print_csv, print_json, print_table, write_file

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
    write_file(output, plan.source)
    if not options.quiet:
        notice(f"Wrote {plan.name} to {output}.")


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
