"""Gives a lowered plan the reduction that was chosen at the call."""

from collections import Counter as Tally
from functools import partial

from msgspec.structs import replace

from orch.plans.collectives import receivers_of
from orch.plans.ir import Block, Buffer, Move, Operand, Plan, Share, Site, Transfer, with_transfers
from orch.plans.lowering.program import Phase, Program

AVERAGE = "average"  # the op that only divides


def with_reduction(program: Program, reduction: str) -> Program:
    if reduction == program.reduction:
        return program
    plan = program.plan
    if reduction == "avg" and any(1 < len(move.sources) != plan.ranks for op in plan.transfers for move in op.moves):
        return replace(program, stages=(*program.stages, _averaging(plan)), reduction=reduction)
    reducing = partial(replace, reduction=reduction)
    stages = tuple(
        Phase(tuple(Block(block.rank, with_transfers(block.ops, reducing)) for block in stage.blocks))
        if isinstance(stage, Phase)
        else stage
        for stage in program.stages
    )
    return replace(program, stages=stages, reduction=reduction)


def arithmetic_of(op: Transfer, move: Move, ranks: int) -> tuple[str, int]:
    """How a move combines its sources, and what it then divides by. A move that sums every rank also averages."""
    averages = op.name == AVERAGE or (op.reduction == "avg" and len(move.sources) > 1)
    return "sum" if op.reduction == "avg" else op.reduction, ranks if averages else 1


def _averaging(plan: Plan) -> Phase:
    """For a plan with partial sums. Only the end of a launch shows that no peer still uses an output."""
    widths = Tally(block.rank for block in plan.blocks)
    blocks = []
    for rank in receivers_of(plan):
        output, width = (Operand(rank, Buffer.OUTPUT, 0),), widths[rank] or 1
        move = Move(output, output, plan.specs[rank].output)
        blocks += [Block(rank, (Transfer(Site.added(rank), AVERAGE, (move,), Share(j, width)),)) for j in range(width)]
    return Phase(tuple(blocks))
