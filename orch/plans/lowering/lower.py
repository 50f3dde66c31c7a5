"""Lowers a plan to a placement."""

from orch.errors import UnsupportedError
from orch.gc_pause import collector_paused
from orch.plans.checker.limits import OverBudgetError
from orch.plans.checker.safeguards import Safeguards
from orch.plans.checker.verdict import Checked, examine
from orch.plans.collectives import chosen_reduction
from orch.plans.ir import Block, Counter, Plan, Post, Site, Take, Transfer, with_transfers
from orch.plans.lowering.phases import assign_phases
from orch.plans.lowering.program import Exchange, Phase, Program, Topology
from orch.plans.lowering.rank_order import RankOrder
from orch.plans.lowering.reduction import with_reduction
from orch.plans.lowering.staging import Staging
from orch.plans.ranges import require_in_range


@collector_paused()
def lower(
    plan: Plan, topology: Topology, checked: Checked | None, *, sizes_vary: bool = False, op: str | None = None
) -> Program:
    """Without `checked`, orch adds every safeguard that a real plan has been seen to need."""
    require_in_range(plan)
    reduction = chosen_reduction(plan, op)
    if len(set(topology.island_of_agent)) > 1:
        return with_reduction(_across_islands(plan, topology, checked or examine(plan), sizes_vary), reduction)
    return with_reduction(_on_one_island(plan, topology, checked, sizes_vary), reduction)


def _on_one_island(plan: Plan, topology: Topology, checked: Checked | None, sizes_vary: bool) -> Program:
    safeguards = checked.safeguards if checked else Safeguards()
    barrier = island_barrier(topology)
    before = barrier if safeguards.entry_barrier or (sizes_vary and safeguards.resize_barrier) else ()
    after = barrier if safeguards.exit_barrier else ()
    ordered = RankOrder(plan)
    phase = Phase(tuple(Block(block.rank, with_transfers(block.ops, ordered)) for block in plan.blocks))
    return Program(plan, topology, (*before, phase, *after), safeguards, plan.reduction, sizes_vary)


def _across_islands(plan: Plan, topology: Topology, checked: Checked, sizes_vary: bool) -> Program:
    refusal = f"{plan.origin} cannot span islands"
    if checked.report.verdict != "ok":
        raise UnsupportedError(
            f"{refusal}: cutting it into phases needs the verdict ok, even with --no-check, and it has "
            f"{checked.report.verdict}. See 'orch check', or run it on one node."
        )
    island_of_rank = [topology.island_of(rank) for rank in range(plan.ranks)]
    try:
        phased = assign_phases(plan, checked, island_of_rank)
    except OverBudgetError as error:
        raise UnsupportedError(f"{refusal}: {error}. Use a smaller plan, or run it on one node.") from None
    ordered = RankOrder(plan)
    ops = [[(phase, ordered(op) if isinstance(op, Transfer) else op) for phase, op in block] for block in phased.ops]
    staging = Staging(phased._replace(ops=ops), island_of_rank)
    # Orders that the plan built through another island are gone, so an island meets at every turn.
    barrier = island_barrier(topology)
    stages: list[Phase | Exchange] = [*barrier]
    for number in range(max((phase for ops in phased.ops for phase, _ in ops), default=0) + 1):
        phase = staging.phase(number)
        for part in ([phase] if phase.blocks else [], staging.crossing(number)):
            stages += [*part, *barrier] if part else []
    safeguards = Safeguards(fenced_ops=phased.fenced_ops, moves_padding=checked.safeguards.moves_padding)
    return Program(plan, topology, tuple(stages), safeguards, plan.reduction, sizes_vary)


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
