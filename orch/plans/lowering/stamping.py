"""Which times a traced block records. Executors and the reader of their stamps all follow this."""

from collections.abc import Iterator

from orch.plans.ir import Barrier, Block, Pipeline, Post, SimpleOp, Take, Transfer, simple_ops
from orch.plans.layout import rounds
from orch.plans.lowering.program import Program

MOST_STAMPS = 1 << 20  # for one launch on one agent


def is_stamped(op: SimpleOp) -> bool:
    """A block stamps its start, and the end of each op that takes time. A `nop` or `flush` takes none in orch."""
    return isinstance(op, Transfer | Barrier) or (isinstance(op, Post | Take) and bool(op.counters))


def agent_blocks(program: Program, agent: int) -> Iterator[Block]:
    return (block for phase in program.phases for block in program.blocks_on(agent, phase))


def executed_ops(block: Block, chunk_bytes: int, *, only_stamped: bool = False) -> int:
    return sum(
        (rounds(op, chunk_bytes) if isinstance(op, Pipeline) else 1)
        * sum(is_stamped(member) or not only_stamped for member in simple_ops([op]))
        for op in block.ops
    )


def stamps_per_block(program: Program, agent: int, chunk_bytes: int, split: int) -> int:
    needed = [1 + executed_ops(block, chunk_bytes, only_stamped=True) for block in agent_blocks(program, agent)]
    return max(1, min(max(needed, default=1), MOST_STAMPS // max(1, len(needed) * split)))
