"""Finds the batches of the counters that blocks share, and the packets that may come from either of two stores.

It assumes the walk's own order, and drops whatever that assumption does not bear out, until the rest proves itself.
That is sound: the first event of a schedule to break such an order would follow only from orders that had held.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise

from orch.plans.checker.clocks import Clock
from orch.plans.checker.limits import MAX_COMPARISONS, OverBudgetError
from orch.plans.checker.memory import Need, Reason
from orch.plans.checker.ordering import Ordering, Rules
from orch.plans.checker.pairing import Batches, Pairing
from orch.plans.checker.walk import Action, Address, Turn, Walk
from orch.plans.ir import Barrier, Counter

_MOST_PASSES = 6
Sides = dict[tuple[Counter, bool], Batches]  # by counter, and whether it is the takes


class Sharing:
    def __init__(self, walk: Walk, rules: Rules) -> None:
        self._rules = rules
        self._walk, self._sides, self._comparisons = walk, _shared_sides(walk), 0
        self._doubtful: frozenset[Address] = frozenset()
        for _ in range(_MOST_PASSES):
            if self._proves_itself():
                break
        else:
            self._sides = {side: [[step for each in batches for step in each]] for side, batches in self._sides.items()}
            self._doubtful = frozenset(address for address, _, _ in walk.repeated_packets)
        self.pairing = self._pairing()

    def needs(self) -> Iterator[Need]:
        """The orders between batches, which lowering must keep."""
        for (counter, _), batches in self._sides.items():
            for earlier, later in pairwise(batches):
                lasts = {step.block: step for step in earlier}.values()
                firsts = {step.block: step for step in reversed(later)}.values()
                for one, other in ((one, other) for one in lasts for other in firsts if one.block != other.block):
                    yield Need(Reason.PAIRING, (self._walk.marker(one),), self._walk.marker(other), counter)
        for (space, byte), first, later_writer in self._walk.repeated_packets:
            if (space, byte) not in self._doubtful:
                yield Need(Reason.CONFLICT, (first,), later_writer, (space, byte, byte + first.length), True, True)

    def _pairing(self) -> Pairing:
        loose = {side: batches for side, batches in self._sides.items() if any(len(batch) > 1 for batch in batches)}
        posts, takes = (
            {counter: loose[counter, side] for counter, side in loose if side is wanted} for wanted in (False, True)
        )
        return Pairing(posts, takes, self._doubtful)

    def _proves_itself(self) -> bool:
        walk = self._walk
        rivals = {later for address, _, later in walk.repeated_packets if address not in self._doubtful}
        if not rivals and all(len(batches) == 1 for batches in self._sides.values()):
            return True
        markers = {walk.marker(step) for batches in self._sides.values() for batch in batches for step in batch}
        ordering = Ordering(walk, self._pairing(), self._rules)
        known = {action: clock for action, clock in ordering.knowledge() if action in markers or action in rivals}
        before = self._sides, self._doubtful
        self._sides = {side: self._merged(batches, known) for side, batches in self._sides.items()}
        self._doubtful |= {
            address
            for address, first, later in walk.repeated_packets
            if later in rivals and not ordering.knows(known[later], first)
        }
        return (self._sides, self._doubtful) == before

    def _merged(self, batches: Batches, known: Mapping[Action, Clock]) -> Batches:
        """Order is transitive, so a use need only follow the batch before its own."""
        merged: Batches = []
        for batch in batches:
            merged.append(batch.copy())
            for step in batch:
                while len(merged) > 1 and not self._follows(step, known[self._walk.marker(step)], merged[-2]):
                    joining = merged.pop()
                    merged[-1] += joining
        return merged

    def _follows(self, step: Turn, clock: Clock, batch: list[Turn]) -> bool:
        for other in reversed(batch):
            self._comparisons += 1
            if other.block != step.block and not clock.reaches(other.block + 1, other.time):
                return False
        if self._comparisons > MAX_COMPARISONS:
            raise OverBudgetError(f"its shared counters have over {MAX_COMPARISONS:,} pairs of uses to order")
        return True


def _shared_sides(walk: Walk) -> Sides:
    """Each use starts as a batch of its own."""
    posts: dict[Counter, list[Turn]] = defaultdict(list)
    takes: dict[Counter, dict[int, Turn]] = defaultdict(dict)
    for step in walk.steps:
        if type(step.op) is not Barrier:
            for counter in step.posts:
                posts[counter].append(step)
            for counter, ticket in step.takes:
                takes[counter][ticket] = step
    sides = {(counter, False): steps for counter, steps in posts.items() if counter in takes}
    sides |= {(counter, True): [steps[ticket] for ticket in sorted(steps)] for counter, steps in takes.items()}
    return {
        side: [[step] for step in steps]
        for side, steps in sides.items()
        if len(steps) > 1 and any(step.block != steps[0].block for step in steps)
    }
