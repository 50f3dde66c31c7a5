"""A trace: when each op ran, on one time axis, and which ended which wait."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SPAN = np.dtype(
    [
        ("name", "S16"),
        ("launch", "i4"),
        ("rank", "i4"),
        ("block", "i4"),  # the plan's thread block, or ADDED_BLOCK or EXCHANGE_BLOCK
        ("slice", "i4"),  # of a split block
        ("op", "i4"),
        ("inner", "i4"),  # its position in a pipeline, or -1
        ("round", "i4"),  # of that pipeline, or -1
        ("peer", "i4"),  # the first other rank that it involves, or -1
        ("peers", "i4"),
        ("bytes", "i8"),  # of data, over all its moves
        ("start", "i8"),  # in nanoseconds
        ("end", "i8"),
        ("waited", "i8"),  # how much of it was spent waiting
        ("id", "i8"),  # the correlation id of its callback events
    ]
)
Spans = NDArray[Any]
ADDED_BLOCK, EXCHANGE_BLOCK = -1, -2
SIGNALS = (b"signal", b"rlxsignal", b"pws", b"pwsf")
WAITS = (b"wait", b"rlxwait", b"sem_acquire", b"barrier")


@dataclass(frozen=True)
class Trace:
    size_bytes: int
    spans: Spans  # each block's in the order that they ran
    links: NDArray[np.int64]  # rows of two spans: one that sent something, and one that waited for it
    clock_error_ns: int | None  # how far ranks may be out of line. None if that is not known
    dropped: int = 0  # spans that did not fit in the buffer
    concurrent: bool = True  # False where the blocks took turns on one processor
    sources: NDArray[np.object_] | None = None  # each span's FILE:LINE or "", if the plan is from Python or XML

    def sources_of(self, spans: slice | list[int]) -> list[str]:
        return [""] * len(self.spans[spans]) if self.sources is None else list(self.sources[spans])


def tracks_of(spans: Spans) -> tuple[Spans, NDArray[np.int64]]:
    """The distinct (rank, block, slice) triples in order, and each span's position among them."""
    keys = np.zeros(len(spans), np.int64)
    for column in (spans["rank"], spans["block"] - EXCHANGE_BLOCK, spans["slice"]):
        keys = keys * (int(column.max(initial=0)) + 1) + column
    _, firsts, positions = np.unique(keys, return_index=True, return_inverse=True)
    return spans[["rank", "block", "slice"]][firsts], positions


def is_sliced(spans: Spans) -> bool:
    return bool(((spans["slice"] > 0) & (spans["block"] >= 0)).any())


def track_name(block: int, part: int, sliced: bool) -> str:
    if block == EXCHANGE_BLOCK:
        return "exchange"
    if block == ADDED_BLOCK:
        return f"added by orch {part}"
    return f"block {block}.{part}" if sliced else f"block {block}"
