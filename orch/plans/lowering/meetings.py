"""Barriers among the agents of an island, inside the phases that they guard.

A launch starts only once all the earlier work on its stream is done. So a block that has heard from any block of each
other agent knows that the whole island has finished everything before this phase.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

from orch.plans.ir import Block, Counter, Post, Site, Take, Transfer, simple_ops
from orch.plans.lowering.program import Exchange, Phase, Topology

ISLAND_BARRIER = "island barrier"
_Counters = dict[tuple[int, int], list[Counter]]  # by agent, and by the block's position among that agent's


def with_meetings(stages: Sequence[Phase | Exchange], topology: Topology) -> Iterator[Phase | Exchange]:
    """An island meets before and after each phase in which its agents use each other's memory.

    An exchange needs no meeting, since only a rank's own blocks use its staging.
    """
    last = max((position for position, stage in enumerate(stages) if isinstance(stage, Phase)), default=0)
    before: set[int] = set()
    for position, stage in enumerate(stages):
        if isinstance(stage, Exchange):
            yield stage
            continue
        sharing = _islands_that_share(stage, topology)
        yield meeting(stage, topology, before | sharing, sharing if position == last else ())
        before = sharing


def _islands_that_share(phase: Phase, topology: Topology) -> set[int]:
    agent_of = topology.agent_of_rank
    return {
        topology.island_of(block.rank)
        for block in phase.blocks
        for op in simple_ops(block.ops)
        if isinstance(op, Transfer)
        and any(agent_of[operand.rank] != agent_of[block.rank] for move in op.moves for operand in move.operands)
    }


def meeting(phase: Phase, topology: Topology, entering: Iterable[int], leaving: Iterable[int]) -> Phase:
    """The agents of these islands meet as the phase starts, and as it ends."""
    entry_pairs, exit_pairs = (list(_pairs(topology, islands)) for islands in (entering, leaving))
    if not entry_pairs and not exit_pairs:
        return phase
    agent_of = topology.agent_of_rank
    leaders = {agent: rank for rank, agent in reversed(list(enumerate(agent_of)))}
    idle = {agent for agent, _ in entry_pairs + exit_pairs} - {agent_of[block.rank] for block in phase.blocks}
    blocks = [*phase.blocks, *(Block(leaders[agent], ()) for agent in sorted(idle))]
    ranks_of_blocks: dict[int, list[int]] = defaultdict(list)
    places = []
    for block in blocks:
        places.append((agent_of[block.rank], len(ranks_of_blocks[agent_of[block.rank]])))
        ranks_of_blocks[agent_of[block.rank]].append(block.rank)

    def counters(pairs: list[tuple[int, int]], at_exit: bool) -> tuple[_Counters, _Counters]:
        """On entry every block waits, and on exit every block posts. The other side's blocks share the work."""
        posts: _Counters = defaultdict(list)
        takes: _Counters = defaultdict(list)
        for sender, receiver in pairs:
            senders, receivers = ranks_of_blocks[sender], ranks_of_blocks[receiver]
            for j in range(len(senders if at_exit else receivers)):
                counter = Counter(receivers[j % len(receivers)], "island", leaders[sender], 2 * j + at_exit)
                posts[sender, j % len(senders)].append(counter)
                takes[receiver, j % len(receivers)].append(counter)
        return posts, takes

    sides = counters(entry_pairs, False), counters(exit_pairs, True)

    def guarded(block: Block, place: tuple[int, int]) -> Block:
        site = Site.added(block.rank, block.ops[0].site.block if block.ops else -1)
        first, last = (
            [op(site, ISLAND_BARRIER, tuple(own[place])) for op, own in ((Post, posts), (Take, takes)) if own[place]]
            for posts, takes in sides
        )
        return Block(block.rank, (*first, *block.ops, *last))

    return Phase(tuple(map(guarded, blocks, places)))


def _pairs(topology: Topology, islands: Iterable[int]) -> Iterator[tuple[int, int]]:
    for island in sorted(set(islands)):
        yield from permutations([agent for agent, own in enumerate(topology.island_of_agent) if own == island], 2)
