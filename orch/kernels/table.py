"""The table that gives each block its addresses and lengths. `Entry` in frame.cuh is the device's side.

An entry is a formula in the launch's size and pointers, so one table serves every launch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orch.kernels.workspace import COUNTER_BYTES, REGION_ALIGNMENT, REGION_OF, Region, WorkspaceMap
from orch.plans.collectives import storage
from orch.plans.ir import USER_BUFFERS, Buffer, Counter, Operand, Plan, SimpleOp
from orch.plans.layout import UNIT, chunks_per_part

ENTRY = np.dtype(
    [
        ("bias", "u8"),
        ("numerator", "i8"),
        ("denominator", "u4"),
        ("parts", "i2"),
        ("base", "u2"),
        ("odd_shift", "u4"),
        ("slice_shift", "u4"),
    ]
)
_ENDLESS = 1 << 62  # the real bytes of a buffer that orch owns, which has no padding


def arguments_layout(bases: int) -> np.dtype[Any]:
    """`Arguments` in frame.cuh."""
    wide = (
        "table",
        "launches",
        "aborted",
        "faults",
        "stamps",
        "stamps_per_block",
        "units",
        "part_bytes",
        "padded_part_bytes",
    )
    narrow = ("first_row", "granule_shift", "deadline", "overlap")
    return np.dtype([*((name, "u8") for name in wide), *((name, "u4") for name in narrow), ("bases", "u8", bases)])


class Formula(NamedTuple):
    bias: int = 0
    numerator: int = 0
    denominator: int = 1
    parts: int = 0
    base: int = 0
    slice_shift: int = 0
    rank: int = -1  # with `region`, the workspace address that is added to `bias`
    region: int = 0


class Slot(NamedTuple):
    formula: Formula
    wait: tuple[SimpleOp, Counter | Operand] | None = None  # what it means if a block gives up here


class Formulas:
    """Makes the formulas of one kernel, and numbers the user buffers that they need."""

    def __init__(self, plan: Plan, counters: Mapping[Counter, int], split: int, ragged: bool) -> None:
        self._plan, self._counters, self._split, self._ragged = plan, counters, split, ragged
        self._per_part = chunks_per_part(plan)
        self.user_buffers: dict[tuple[int, Buffer], int] = {}

    def counter(self, counter: Counter) -> Formula:
        offset = self._counters[counter] * self._split * COUNTER_BYTES
        return Formula(offset, slice_shift=COUNTER_BYTES, rank=counter.owner, region=Region.COUNTERS)

    def operand(self, operand: Operand) -> list[Formula]:
        """One formula, or the three that ragged.cuh describes."""
        rank, buffer, chunk = storage(self._plan, operand)
        chunk_scale = UNIT * self._split
        if buffer is Buffer.PACKETS:
            return [Formula(numerator=2 * chunk * chunk_scale, rank=rank, region=Region.PACKETS)]
        if buffer in USER_BUFFERS:
            part, within = divmod(chunk, self._per_part)
            base = self.user_buffers.setdefault((rank, buffer), len(self.user_buffers) + 1)
            address = Formula(numerator=within * chunk_scale, parts=part, base=base)
            real = Formula(numerator=-within * chunk_scale, parts=1)
            padding = Formula(0, (chunk - within) * chunk_scale, parts=-part, rank=rank, region=REGION_OF[buffer])
        else:
            address = Formula(numerator=chunk * chunk_scale, rank=rank, region=REGION_OF[buffer])
            real, padding = Formula(_ENDLESS), Formula()
        return [address, real, padding] if self._ragged else [address]


def stack_rows(rows: Sequence[Sequence[Slot]]) -> NDArray[np.int64]:
    """The formulas' fields as one array, with short rows padded."""
    stacked = np.full((len(rows), max(map(len, rows), default=1), len(Formula())), Formula(), np.int64)
    for number, row in enumerate(rows):
        stacked[number, : len(row)] = [slot.formula for slot in row]
    return stacked


def build_table(formulas: NDArray[np.int64], workspace: WorkspaceMap, addresses: Mapping[int, int]) -> NDArray[Any]:
    """`addresses` has the workspace of each rank that the formulas name."""
    field = dict(zip(Formula._fields, np.moveaxis(formulas, -1, 0), strict=True))
    rank, region = field.pop("rank"), field.pop("region")
    starts = np.array([addresses.get(owner, 0) for owner in range(len(workspace.offsets))], np.int64)
    offsets, halves = np.array(workspace.offsets), np.array(workspace.half_bytes)
    field["bias"] = field["bias"] + np.where(rank >= 0, starts[rank] + offsets[rank, region], 0)
    field["odd_shift"] = np.where(region >= Region.SCRATCH, halves[rank] // REGION_ALIGNMENT, 0)
    table = np.zeros(rank.shape, ENTRY)
    for name, values in field.items():
        table[name] = values
    return table
