"""Who can answer whom, where several blocks post to one counter or take from it.

Each side of such a counter falls into batches. All of one batch comes before all of the next in every schedule, and
within a batch only each block's own order is sure. A take has at least the ticket, and has seen at least the posts,
that this leaves it. So the last of n waits follows all n posts, whoever answered whom.
"""

from bisect import bisect_right
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from orch.plans.checker.walk import Address, Tickets, Turn
from orch.plans.ir import Counter

Batches = list[list[Turn]]  # in the order of the posts' counts, or of the takes' tickets


class _Counts(NamedTuple):
    ends: list[int]  # the counter's count after each batch
    busiest: list[
        list[tuple[int, int, int]]
    ]  # for each batch, blocks by their posts in it: those, block, earlier posts


class Pairing:
    """A side whose uses have one order is left out."""

    def __init__(
        self, posts: Mapping[Counter, Batches], takes: Mapping[Counter, Batches], doubtful_packets: frozenset[Address]
    ) -> None:
        self.posts, self.takes = posts, takes
        self.doubtful_packets = doubtful_packets  # stored twice, so that a reader cannot tell which store it saw

    @property
    def is_open(self) -> bool:
        return bool(self.posts or self.takes or self.doubtful_packets)

    def _ticket_ranges(self) -> Iterator[tuple[Counter, int, int, int, int]]:
        """For each take: its counter, its block, and its ticket in the walk, at the earliest and at the latest."""
        for counter, batches in self.takes.items():
            before = 0
            for batch in batches:
                total, seen = Tally(step.block for step in batch), Tally[int]()
                for ticket, step in enumerate(batch, before + 1):
                    seen[step.block] += 1
                    latest = before + len(batch) - (total[step.block] - seen[step.block])
                    yield counter, step.block, ticket, before + seen[step.block], latest
                before += len(batch)

    @cached_property
    def earliest_tickets(self) -> dict[tuple[Counter, int], int]:
        return {(counter, ticket): earliest for counter, _, ticket, earliest, _ in self._ticket_ranges()}

    @cached_property
    def latest_tickets(self) -> Tickets:
        tickets = defaultdict(list)
        for counter, block, _, _, latest in self._ticket_ranges():
            tickets[counter, block].append(latest)
        return tickets

    @cached_property
    def _counts(self) -> dict[Counter, _Counts]:
        counts = {}
        for counter, batches in self.posts.items():
            earlier, busiest = Tally[int](), []
            for batch in batches:
                within = Tally(step.block for step in batch)
                busiest.append([(posts, block, earlier[block]) for block, posts in within.most_common()])
                earlier.update(within)
            counts[counter] = _Counts(list(accumulate(map(len, batches))), busiest)
        return counts

    def certain_posts(self, counter: Counter, posts: int) -> tuple[int, list[tuple[int, int]]]:
        """Of this many posts: how many fill whole batches, and then the least count that some blocks have reached."""
        ends, busiest = self._counts[counter]
        batch = bisect_right(ends, posts)
        whole = ends[batch - 1] if batch else 0
        certain = []
        for within, block, earlier in busiest[batch] if posts > whole else ():
            if within <= (missing := ends[batch] - posts):
                break
            certain.append((block, earlier + within - missing))
        return whole, certain


# The walk's own pairing. It holds in one schedule at least, so an order that it lacks is truly lacking.
AS_WALKED = Pairing({}, {}, frozenset())
