"""Works out the collective and the rank count of a test that does not state them, from what its table shows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from orch.importers.nccl_tests.printed import ELEMENTS, PrintedTest
from orch.plans.collectives import COLLECTIVES, Collective

_INFERRED_RANKS = range(1, 1026)


class _Shape(NamedTuple):
    reduces: bool | None  # whether it prints a reduction. None: that depends on the version
    rooted: bool
    divided: bool  # whether `count` is of one rank's part
    bus_factor: Callable[[int], float]
    checks_in_place: bool = True


def _shape(collective: Collective) -> _Shape:
    return _Shape(
        None if collective.name == "sendrecv" else collective.reduces,
        collective.is_rooted,
        collective.input_per_rank or collective.output_per_rank,
        collective.bus_factor,
        checks_in_place=collective.name not in ("alltoall", "sendrecv"),
    )


SHAPES = {name: _shape(collective) for name, collective in COLLECTIVES.items()}
SHAPES["hypercube"] = _Shape(False, False, True, lambda _: 1)  # a test of nccl-tests, and no collective


def fitting(test: PrintedTest, collective: str | None, ranks: int | None) -> list[tuple[str, int]]:
    """The pairs of a collective and a rank count that agree with what is given, and with the table."""
    lowest, highest = _ratio_bounds(test)
    parts = {
        row.size_bytes / row.elements / ELEMENTS[row.dtype][1]
        for row in test.rows
        if row.elements and row.dtype in ELEMENTS
    }
    return [
        (name, count)
        for name, shape in SHAPES.items()
        if collective in (None, name) and _columns_fit(test, name, shape)
        for count in ([ranks] if ranks else _INFERRED_RANKS)
        if lowest <= shape.bus_factor(count) <= highest and parts <= {count if shape.divided else 1}
    ]


def _ratio_bounds(test: PrintedTest) -> tuple[float, float]:
    """Of busbw over algbw, allowing for the rounding of both."""
    lowest, highest = 0.0, math.inf
    for timing in (timing for row in test.rows for timing in (row.out_of_place, row.in_place) if timing):
        if (algbw := timing.algbw_gbps or 0) > 0.01 and (busbw := timing.busbw_gbps) is not None:
            lowest = max(lowest, (busbw - _rounding(busbw)) / (algbw + _rounding(algbw)))
            highest = min(highest, (busbw + _rounding(busbw)) / (algbw - _rounding(algbw)))
    return lowest, highest


def _rounding(printed: float) -> float:
    return 0.0051 if printed < 1000 else 0.051 if printed < 10_000 else 0.51


def _columns_fit(test: PrintedTest, name: str, shape: _Shape) -> bool:
    if not (rows := test.rows):
        return True
    reduces = any(row.redop not in (None, "", "none") for row in rows)
    in_place_checks: Sequence[bool] = [
        row.in_place.check is not None
        for row in rows
        if row.in_place and row.out_of_place and row.out_of_place.check is not None
    ]
    # Before the columns were unified, only alltoall had a blank `redop`, and allgather had none.
    has_redop = rows[0].redop is not None
    in_old_log = not test.counts_wrong and name == ("allgather" if has_redop else "alltoall")
    return (
        shape.reduces in (None, reduces)
        and shape.rooted == any(row.root >= 0 for row in rows)
        and (not in_place_checks or shape.checks_in_place == any(in_place_checks))
        and not in_old_log
    )
