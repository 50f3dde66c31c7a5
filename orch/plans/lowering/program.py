"""A plan lowered to a placement: what both executors run."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from orch.plans.checker.safeguards import Safeguards
from orch.plans.checker.spares import Spares, find_spares
from orch.plans.collectives import storage
from orch.plans.ir import USER_BUFFERS, Block, Buffer, Operand, Plan, SimpleOp, Transfer, simple_ops


class Topology(NamedTuple):
    """An agent's ranks run in one launch. Agents of one island reach each other's memory."""

    agent_of_rank: tuple[int, ...]
    island_of_agent: tuple[int, ...]

    @classmethod
    def together(cls, ranks: int) -> "Topology":
        return cls((0,) * ranks, (0,))

    def ranks_of(self, agent: int) -> list[int]:
        return [rank for rank, host in enumerate(self.agent_of_rank) if host == agent]

    def island_of(self, rank: int) -> int:
        return self.island_of_agent[self.agent_of_rank[rank]]

    def island_agents(self, agent: int) -> list[int]:
        return [peer for peer, island in enumerate(self.island_of_agent) if island == self.island_of_agent[agent]]


class Phase(NamedTuple):
    """Blocks that run together, in one launch on each agent."""

    blocks: tuple[Block, ...]


class Message(NamedTuple):
    source: Operand
    destination: Operand
    chunks: int


class Exchange(NamedTuple):
    """Copies between the staging buffers of different islands. Both ends post them in this order."""

    messages: tuple[Message, ...]


class Program(Struct, frozen=True, dict=True):
    plan: Plan
    topology: Topology
    stages: tuple[Phase | Exchange, ...]
    safeguards: Safeguards
    reduction: str  # as chosen at the call
    sizes_vary: bool  # between the launches of one executor

    @property
    def phases(self) -> list[Phase]:
        return [stage for stage in self.stages if isinstance(stage, Phase)]

    @property
    def exchanges(self) -> list[Exchange]:
        return [stage for stage in self.stages if isinstance(stage, Exchange)]

    @property
    def crossing_chunks(self) -> int:
        return sum(message.chunks for exchange in self.exchanges for message in exchange.messages)

    @cached_property
    def spares(self) -> Spares:
        """Only kernels need them, so they are not worked out while lowering."""
        return find_spares(self.plan, self.safeguards)

    @cached_property
    def reached_by_peers(self) -> frozenset[Buffer]:
        return reached_by_peers(self.plan, (op for op in self.ops() if isinstance(op, Transfer)))

    def blocks_on(self, agent: int, phase: Phase) -> list[Block]:
        return [block for block in phase.blocks if self.topology.agent_of_rank[block.rank] == agent]

    def ops(self) -> Iterator[SimpleOp]:
        return (op for phase in self.phases for block in phase.blocks for op in simple_ops(block.ops))

    @cached_property
    def extents(self) -> Tally[tuple[int, Buffer]]:
        """How many chunks of each rank's buffers the ops reach. Scratch is sized from this."""
        extents: Tally[tuple[int, Buffer]] = Tally()
        for move in (move for op in self.ops() if isinstance(op, Transfer) for move in op.moves):
            for rank, buffer, chunk in move.operands:
                extents[rank, buffer] = max(extents[rank, buffer], chunk + move.chunks)
        return extents


def reached_by_peers(plan: Plan, transfers: Iterable[Transfer]) -> frozenset[Buffer]:
    """The user buffers whose memory another rank uses."""
    moves = ((op.site.rank, move) for op in transfers for move in op.moves)
    far = {to for rank, move in moves for to in move.operands if to.rank != rank and to.buffer in USER_BUFFERS}
    return frozenset(storage(plan, operand).buffer for operand in far)
