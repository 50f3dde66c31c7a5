"""Gives a lowered plan the reduction that was chosen at the call."""

from collections import Counter as Tally
from typing import TypeVar

from msgspec.structs import replace

from orch.plans.collectives import receivers_of
from orch.plans.ir import Block, Buffer, Move, Op, Operand, Pipeline, Plan, Share, Site, Transfer
from orch.plans.lowering.program import Phase, Program

AVERAGE = "average"  # the op that divides by the number of ranks
AnyOp = TypeVar("AnyOp", bound=Op)


def with_reduction(program: Program, reduction: str) -> Program:
    if reduction == program.reduction:
        return program
    if reduction == "avg":
        return replace(program, stages=(*program.stages, _averaging(program.plan)), reduction=reduction)
    stages = tuple(
        Phase(tuple(Block(block.rank, _reducing(block.ops, reduction)) for block in stage.blocks))
        if isinstance(stage, Phase)
        else stage
        for stage in program.stages
    )
    return replace(program, stages=stages, reduction=reduction)


def _reducing(ops: tuple[AnyOp, ...], reduction: str) -> tuple[AnyOp, ...]:
    def changed(op: AnyOp) -> AnyOp:
        if isinstance(op, Pipeline):
            return replace(op, ops=_reducing(op.ops, reduction))
        return replace(op, reduction=reduction) if isinstance(op, Transfer) else op

    return tuple(map(changed, ops))


def _averaging(plan: Plan) -> Phase:
    """A phase of its own, since only the end of a launch shows that no peer still reads or writes an output."""
    widths = Tally(block.rank for block in plan.blocks)
    blocks = []
    for rank in receivers_of(plan):
        output, width = (Operand(rank, Buffer.OUTPUT, 0),), widths[rank] or 1
        move = Move(output, output, plan.specs[rank].output)
        blocks += [Block(rank, (Transfer(Site.added(rank), AVERAGE, (move,), Share(j, width)),)) for j in range(width)]
    return Phase(tuple(blocks))
