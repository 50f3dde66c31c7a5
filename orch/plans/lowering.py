"""Lowers a plan to a placement."""

from orch.plans.ir import Block, Counter, Plan, Post, Site, Take
from orch.plans.program import Phase, Program, Safeguards, Topology
from orch.plans.ranges import require_in_range


def lower(plan: Plan, topology: Topology, safeguards: Safeguards) -> Program:
    require_in_range(plan)
    barrier = island_barrier(topology)
    stages = [
        *(barrier if safeguards.entry_barrier else ()),
        Phase(plan.blocks),
        *(barrier if safeguards.exit_barrier else ()),
    ]
    return Program(plan, topology, tuple(stages), safeguards.fenced_ops)


def island_barrier(topology: Topology) -> tuple[Phase, ...]:
    """A phase in which each island's agents meet, or none if every island has a single agent.

    One rank speaks for each agent: the end of a launch already orders the ranks that shared it.
    """
    leaders = [topology.ranks_of(agent)[0] for agent in range(len(topology.island_of_agent))]
    blocks = []
    for agent, rank in enumerate(leaders):
        if peers := [leaders[peer] for peer in topology.island_agents(agent) if peer != agent]:
            site = Site.added(rank)
            arrive = Post(site, "island barrier", tuple(Counter(peer, "island", rank, 0) for peer in peers))
            await_all = Take(site, "island barrier", tuple(Counter(rank, "island", peer, 0) for peer in peers))
            blocks.append(Block(rank, (arrive, await_all)))
    return (Phase(tuple(blocks)),) if blocks else ()
