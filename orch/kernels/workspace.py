"""The memory that an executor keeps for each rank: counters, padding, staging and scratch."""

from collections import Counter as Tally
from enum import IntEnum
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from orch.plans.ir import Barrier, Buffer, Counter, Post, Take, Transfer
from orch.plans.layout import round_up
from orch.plans.lowering.program import Program

COUNTER_BYTES = 128  # a cache line each, so that polling one does not slow another
REGION_ALIGNMENT = 256


class Region(IntEnum):
    COUNTERS = 0
    INPUT_PADDING = 1
    OUTPUT_PADDING = 2
    STAGING = 3
    SCRATCH = 4
    PACKETS = 5


REGION_OF = {
    Buffer.INPUT: Region.INPUT_PADDING,
    Buffer.OUTPUT: Region.OUTPUT_PADDING,
    Buffer.STAGING: Region.STAGING,
    Buffer.SCRATCH: Region.SCRATCH,
    Buffer.PACKETS: Region.PACKETS,
}


def number_counters(program: Program) -> dict[Counter, int]:
    """Each counter's position on its owner. Every agent derives the same numbers."""
    numbers: dict[Counter, int] = {}
    used: Tally[int] = Tally()
    for op in program.ops():
        counters: tuple[Counter, ...] = ()
        if isinstance(op, Post | Take):
            counters = op.counters
        elif isinstance(op, Barrier):
            counters = (op.counter,)
        elif isinstance(op, Transfer):
            counters = op.signals
        for counter in counters:
            if counter not in numbers:
                numbers[counter] = used[counter.owner]
                used[counter.owner] += 1
    return numbers


class WorkspaceMap:
    """Offsets within each rank's workspace. They stay put for every size up to the capacity."""

    def __init__(
        self, program: Program, counters: dict[Counter, int], split: int, chunk_bytes: int, padding_bytes: int
    ) -> None:
        """`padding_bytes` is the most padding that a user buffer has for each of its chunks."""
        plan, extents = program.plan, program.extents
        self._plan, self._counters, self._split = plan, counters, split
        owned = Tally(counter.owner for counter in counters)
        self.offsets: list[list[int]] = []  # by rank and region
        self.half_bytes: list[int] = []  # from one half of double scratch to the other
        self.total_bytes: list[int] = []
        for rank, spec in enumerate(plan.specs):
            lengths = (
                owned[rank] * COUNTER_BYTES * split,
                spec.input * padding_bytes,
                spec.output * padding_bytes,
                extents[rank, Buffer.STAGING] * chunk_bytes,
                extents[rank, Buffer.SCRATCH] * chunk_bytes,
                extents[rank, Buffer.PACKETS] * chunk_bytes * 2,
            )
            *offsets, end = accumulate((round_up(length, REGION_ALIGNMENT) for length in lengths), initial=0)
            self.offsets.append(offsets)
            self.half_bytes.append(end - offsets[Region.SCRATCH] if plan.double_scratch else 0)
            self.total_bytes.append(end + self.half_bytes[-1])

    def initial_counters(self, rank: int) -> NDArray[np.uint64]:
        own = [counter for counter in self._counters if counter.owner == rank]
        words = np.zeros((len(own), self._split, COUNTER_BYTES // 8), np.uint64)
        for counter in own:
            words[self._counters[counter], :, 0] = self._plan.initial_count(counter)
        return words
