"""The few sizes that stand for all. Sizes here count the 16-byte units in one chunk.

A launch's shape is the number of rounds of each pipeline, and the order in which the ends of all accesses fall within a
chunk. Launches of one shape have one verdict. The shape changes only where two ends meet, and once each pipeline has
had a first, a middle and a last round beyond its slack, further rounds only repeat the middle one.
"""

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from itertools import count, groupby, pairwise, takewhile
from typing import NamedTuple

from orch.plans.checker.pipelines import Group, moves_in
from orch.plans.ir import WHOLE, Plan, Share
from orch.plans.layout import UNIT, ceil_div, share_span

ROUNDS = 3
_GENERIC_UNITS = 1 << 20
_MOST_SLOPES = 4096


class _Rhythm(NamedTuple):
    """Ends meet at sizes of `step` / slope, and at their multiples."""

    step: int
    slopes: frozenset[Fraction]
    settled: int  # the size beyond which nothing new happens
    stretch: int  # how many consecutive sizes show all that can happen there


class Shapes:
    def __init__(self, plan: Plan, groups: Sequence[Group] = ()) -> None:
        """`groups` are those of the plan's pipelines."""
        self._forms = {(move.chunks, op.share) for op in plan.transfers for move in op.moves}
        self._paces = sorted({(each.unit_bytes // UNIT, each.chunks) for each in plan.pipelines})
        self._windowed = {
            (move.chunks, op.share, pipeline.unit_bytes // UNIT, pipeline.chunks)
            for pipeline, op, move in moves_in(plan.pipelines)
            if not move.has_packets
        }
        self._fractions = sorted(
            {Fraction(0)}
            | {
                Fraction(chunks * edge, blocks) % 1
                for chunks, (position, blocks) in self._forms
                for edge in (position, position + 1)
            }
        )
        self._gap = min(after - before for before, after in pairwise([*self._fractions, Fraction(1)]))
        self.roomy = math.ceil(1 / self._gap)  # from here on, no block's share and no overlap of two is empty
        self.generic = max(self.roomy, _GENERIC_UNITS)
        self._rhythms = self._find_rhythms(groups) if groups else set()
        self.settled = max((rhythm.settled for rhythm in self._rhythms), default=self.roomy)
        self.work = 0  # spent on telling shapes apart

    @property
    def has_shares(self) -> bool:
        return any(share != WHOLE for _, share in self._forms)

    def earlier_by(self, size: int) -> int:
        """How much smaller a size can be, for a launch that lacks only some middle rounds."""
        period = math.lcm(*(unit for unit, _ in self._paces)) * math.lcm(*(f.denominator for f in self._fractions))
        return max(0, size - self.settled) // period * period

    def last_size(self, least: int, most: int) -> int:
        """The largest that `ascending` comes to."""
        return min(most, max(self._end(rhythm, least) for rhythm in self._rhythms))

    def ascending(self, least: int, most: int) -> Iterator[tuple[int, Hashable]]:
        """For a plan with pipelines: sizes with their shapes, and no other shape between two of them."""
        streams: list[Iterator[int]] = [iter([least, self.last_size(least, most)])]
        streams.append(iter(range(least, min(most, self.roomy) + 1)))
        for rhythm in self._rhythms:
            streams += (
                self._meetings(rhythm.step, slope, least, min(most, self._end(rhythm, least)))
                for slope in rhythm.slopes
            )
        for size, _ in groupby(heapq.merge(*streams)):
            yield size, self.shape(size)

    def descending(self, least: int, most: int, shares_matter: bool) -> Iterator[tuple[int, Hashable]]:
        """Likewise for a plan without. An empty share matters only if it takes a packet's order with it."""
        largest = min(most, self.generic)
        yield largest, self.shape(largest)
        if shares_matter or largest < self.roomy:
            yield from ((size, self.shape(size)) for size in range(min(largest, self.roomy) - 1, least - 1, -1))

    def shape(self, size: int) -> Hashable:
        edges = [edge for chunks, share in self._forms for edge in self._span(size, chunks, share)]
        for chunks, share, unit, paced in self._windowed:
            first, last = self._span(size, chunks, share)
            edges += (-1, *range(first, min(last, first + ceil_div(paced * size, unit) * unit + 1), unit))
        self.work += len(edges) + 1
        places = {
            offset: place for place, offset in enumerate(sorted({0, *(edge % size for edge in edges if edge >= 0)}))
        }
        order = tuple((edge // size, places[edge % size]) if edge >= 0 else None for edge in edges)
        return tuple(ceil_div(paced * size, unit) for unit, paced in self._paces), order

    @staticmethod
    def _span(size: int, chunks: int, share: Share) -> tuple[int, int]:
        first, last = share_span(chunks * size * UNIT, share)
        return first // UNIT, last // UNIT

    def _end(self, rhythm: _Rhythm, least: int) -> int:
        return max(rhythm.settled, least - 1 + rhythm.stretch)

    def _meetings(self, step: int, slope: Fraction, least: int, most: int) -> Iterator[int]:
        """Shares round down, which blurs a meeting over a few sizes."""
        blur = math.ceil(1 / slope) if self.has_shares else 0

        def around() -> Iterator[int]:
            size = least
            for multiple in count(max(1, int((least - blur - 1) * slope / step))):
                exact = multiple * step / slope
                yield from range(max(size, math.ceil(exact) - 1 - blur), math.floor(exact) + 2 + blur)
                size = max(size, math.floor(exact) + 2 + blur)

        return takewhile(lambda size: size <= most, around())

    def _find_rhythms(self, groups: Sequence[Group]) -> set[_Rhythm]:
        if all(group.in_step for group in groups):
            return set(map(self._rhythm_in_step, groups))
        units = [unit for unit, _ in self._paces]
        longest = max(*(paced for _, paced in self._paces), *(chunks for chunks, _ in self._forms), 1)
        if len(self._fractions) ** 2 * longest > _MOST_SLOPES:
            step, slopes = 1, {Fraction(1)}  # every size
        else:
            apart = {(one - other) % 1 for one in self._fractions for other in self._fractions}
            step = math.gcd(*units)
            slopes = {part + whole for part in apart for whole in range(longest + 1) if 0 < part + whole <= longest}
        stretch = max(ROUNDS * max(units), math.lcm(*units)) * self.roomy
        slack = sum(group.slack for group in groups if not group.in_step) + max(group.slack for group in groups)
        return {_Rhythm(step, frozenset(slopes), stretch + slack * max(units) * self.roomy, stretch)}

    def _rhythm_in_step(self, group: Group) -> _Rhythm:
        unit, paced = group.pipelines[0].unit_bytes // UNIT, Fraction(group.pipelines[0].chunks)
        forms = {(move.chunks, op.share.blocks) for _, op, move in moves_in(group.pipelines)}
        slopes = frozenset({paced, *(Fraction(*form) for form in forms)})
        stretch = math.ceil(ROUNDS * unit / min(slopes))
        # With slack, an op outside the pipelines can be ordered against some rounds, and it may use only a sliver.
        settled = math.ceil((ROUNDS + group.slack) * unit / self._gap) if group.slack else stretch
        return _Rhythm(unit, slopes, max(settled, stretch + self.roomy - 1), stretch)
