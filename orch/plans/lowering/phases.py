"""Decides in which phase each op runs when the ranks are on several islands.

Phase p accesses its own island at time 2p. What it stores on another island lands at 2p + 1, and what it
reads from there was fetched at 2p - 1. Each op gets the least phase that keeps every order which the
result relies on. Signals between islands play no part, since the exchanges take their place.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from orch.errors import UnsupportedError
from orch.plans.checker.hazards import fences_needed
from orch.plans.checker.memory import Memory, Need, Reason
from orch.plans.checker.ordering import Ordering, Rules
from orch.plans.checker.verdict import GENERIC_CHUNK_BYTES, examine
from orch.plans.checker.walk import Action, Turn, Walk
from orch.plans.ir import Barrier, Block, Buffer, Counter, Plan, SimpleOp, Transfer, simple_ops


class Phased(NamedTuple):
    ops: list[list[tuple[int, SimpleOp]]]  # for each block, its ops with their phases
    fenced_ops: frozenset[str]


def assign_phases(plan: Plan, island_of_rank: Sequence[int]) -> Phased:
    """The plan must have the verdict `ok`."""
    plan = _without_pipelines(plan)
    walk = Walk(plan, GENERIC_CHUNK_BYTES)
    memory = Memory(walk)
    _require_ready_packets(plan, memory)
    rules = Rules(queued_ports=False, island_of_rank=island_of_rank)
    clock = _Clock(walk, island_of_rank)
    needs = [need for need in memory.needs if clock.concerns(need)]
    local = [need for need in needs if clock.is_local(need) and need.reason is not Reason.PACKET]
    unordered = set(Ordering(walk, memory, rules).unmet(local))
    ordered = [need for need in local if need not in unordered]
    exempt = set(ordered) | {need for need in needs if clock.is_local(need) and need.reason is Reason.PACKET}
    ops: list[list[tuple[int, SimpleOp]]] = [[] for _ in plan.blocks]
    for step, phase in clock.run(needs, exempt):
        # A barrier appears twice, and its departure has the phase that all its members share.
        if not (isinstance(step.op, Barrier) and step.posts):
            ops[step.block].append((phase, step.op))
    return Phased(ops, fences_needed(walk, memory, ordered, rules).ops)


def _without_pipelines(plan: Plan) -> Plan:
    """An exchange for each round would be slow, so a pipeline runs as one round over whole operands."""
    if not plan.pipelines:
        return plan
    blocks = tuple(Block(block.rank, tuple(simple_ops(block.ops))) for block in plan.blocks)
    flattened = replace(plan, blocks=blocks)
    report = examine(flattened).report
    if report.verdict != "ok":
        cause = next(finding for finding in report.findings if finding.severity == "error" or finding.kind == "unknown")
        raise UnsupportedError(
            f"{plan.origin} cannot span islands: there its pipelines run as a single round, and it is not sound that "
            f"way. Run it on one node, or give its pipelines the same number of rounds. {cause.message}"
        )
    return flattened


def _require_ready_packets(plan: Plan, memory: Memory) -> None:
    for (_, buffer, _), history in memory.cells.items():
        if buffer is Buffer.PACKETS and not history.values_stored and history.readers and (op := history.readers[0].op):
            raise UnsupportedError(
                f"{plan.origin} cannot span islands: {op.describe()} copies packets that no op has written, and only "
                "ready packets can cross. Copy just the written chunks, or run it on one node."
            )


class _Clock:
    def __init__(self, walk: Walk, island_of_rank: Sequence[int]) -> None:
        self._walk, self._island = walk, island_of_rank
        self._phase_of: dict[Action, int] = {}

    def concerns(self, need: Need) -> bool:
        if isinstance(need.subject, Counter):
            return self._within_island(need.subject)
        return need.reason in (Reason.CONFLICT, Reason.PACKET)

    def is_local(self, need: Need) -> bool:
        owner = self._island[need.subject[0]]
        return all(self._island[action.rank] == owner for action in (*need.earlier, need.later))

    def _within_island(self, counter: Counter) -> bool:
        return counter.kind == "barrier" or self._island[counter.owner] == self._island[counter.sender]

    def _lag(self, action: Action, need: Need, stores: bool) -> int:
        return 0 if self._island[action.rank] == self._island[need.subject[0]] else 1 if stores else -1

    def run(self, needs: list[Need], exempt: set[Need]) -> Iterator[tuple[Turn, int]]:
        needs_of = defaultdict(list)
        for need in needs:
            needs_of[need.later].append(need)
        of_block = [0] * len(self._walk.plan.blocks)
        of_post: dict[Counter, list[int]] = defaultdict(lambda: [0])
        for step in self._walk.steps:
            actions = [*step.actions, *([step.marker] if step.marker else [])]
            bounds = [of_block[step.block], self._least_for_operands(step)]
            bounds += (self._least_for(need, need in exempt) for action in actions for need in needs_of[action])
            bounds += (
                of_post[counter][max(0, count - self._walk.plan.initial_count(counter))]
                for counter, count in step.takes
                if self._within_island(counter)
            )
            phase = of_block[step.block] = max(bounds)
            self._phase_of |= dict.fromkeys(actions, phase)
            for counter in step.posts:
                of_post[counter].append(max(phase, of_post[counter][-1]))
            yield step, phase

    def _least_for(self, need: Need, exempt: bool) -> int:
        if exempt:
            return max(self._phase_of[action] for action in need.earlier)
        over = min(2 * self._phase_of[action] + self._lag(action, need, need.earlier_stores) for action in need.earlier)
        return (over - self._lag(need.later, need, need.later_stores)) // 2 + 1

    def _least_for_operands(self, step: Turn) -> int:
        if not isinstance(step.op, Transfer):
            return 0
        rank = step.op.site.rank
        sources = (source for move in step.op.moves for source in move.sources)
        return int(any(self._island[source.rank] != self._island[rank] for source in sources))
