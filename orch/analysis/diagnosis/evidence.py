"""Sets each run against its like on other hosts, and gives it one speed for its whole sweep."""

import re
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orch.db.readings import Cell, Reading
from orch.phrases import counted
from orch.plans.layout import ceil_div
from orch.settings import OPTIONS

Hosts = tuple[str, ...]
FEWEST_TO_COMPARE = 3  # sets of hosts
_GOOD_QUANTILE = 0.75  # one bad node of three spoils most pairs, so the median pair is no standard
_GPU_TOLERANCE, _CPU_TOLERANCE = 0.2, 0.4
_SAYS_NOTHING_OF_SPEED = re.compile("DEBUG|HOSTID|COMM_ID")


class Test(NamedTuple):
    """What ran, and how wide."""

    plan: str
    collective: str
    ranks: int
    nodes: int
    backend: str

    @property
    def width(self) -> int:
        return ceil_div(self.ranks, self.nodes)

    @property
    def breadth(self) -> str:
        return f"{counted(self.width, 'rank' if self.backend == 'cpu' else 'GPU')} a node"


class Evidence(NamedTuple):
    run_id: int
    hosts: Hosts
    test: Test
    speed: float | None  # 1 is normal. None if it failed, and NaN if too few runs are like it
    is_bad: bool


class _LikeRuns:
    def __init__(self) -> None:
        self.runs: list[tuple[int, Hosts, Test]] = []
        self._columns: dict[Cell, int] = {}
        self._rows: list[tuple[array[int], array[float]]] = []

    def add(self, reading: Reading, test: Test) -> None:
        self.runs.append((reading.run_id, reading.hosts, test))
        columns = (self._columns.setdefault(cell, len(self._columns)) for cell in reading.times)
        self._rows.append((array("q", columns), array("d", reading.times.values())))

    def speeds(self) -> NDArray[np.float64]:
        """The lower of the geometric means over all sizes and over the largest third. NaN where too few share one."""
        run = np.repeat(np.arange(len(self._rows)), [len(columns) for columns, _ in self._rows])
        cell = np.concatenate([columns for columns, _ in self._rows])
        time = np.log(np.concatenate([times for _, times in self._rows]))
        numbers: dict[Hosts, int] = {}
        unit = np.array([numbers.setdefault(hosts, len(numbers)) for _, hosts, _ in self.runs])
        counts = np.bincount(cell)
        in_order, starts = time[np.lexsort((time, cell))], np.cumsum(counts) - counts
        medians = (in_order[starts + (counts - 1) // 2] + in_order[starts + counts // 2]) / 2
        is_shared = np.bincount(np.unique(cell * len(numbers) + unit[run]) // len(numbers)) >= FEWEST_TO_COMPARE
        if not is_shared.any():
            return np.full(len(self._rows), np.nan)
        size = np.array([each[0] for each in self._columns])
        sizes = np.unique(size[is_shared])
        is_large = is_shared & (size >= sizes[2 * len(sizes) // 3])

        def over(chosen: NDArray[np.bool_]) -> NDArray[np.float64]:
            weights = np.bincount(run, chosen[cell])
            means = np.bincount(run, chosen[cell] * (medians[cell] - time)) / np.where(weights, weights, np.nan)
            return np.asarray(np.exp(means - np.nanquantile(means, _GOOD_QUANTILE, method="higher")))

        return np.asarray(np.fmin(over(is_shared), over(is_large)))


def _likeness(reading: Reading) -> Hashable:
    settings = reading.settings
    chosen = tuple(getattr(settings, name) for name, option in OPTIONS.items() if option.compared)
    variables = frozenset(each for each in reading.nccl_settings.items() if not _SAYS_NOTHING_OF_SPEED.search(each[0]))
    return reading.setup, chosen, settings.op, variables


def weigh(readings: Iterable[Reading], tolerance: float | None) -> Iterator[Evidence]:
    """A run with too few like ones only shows that it passed."""
    groups: dict[Hashable, _LikeRuns] = defaultdict(_LikeRuns)
    for reading in readings:
        test = Test(reading.plan, reading.collective, reading.ranks, reading.nodes, reading.backend)
        if reading.has_failed:
            yield Evidence(reading.run_id, reading.hosts, test, None, True)
        elif reading.times:
            groups[_likeness(reading)].add(reading, test)
    for group in groups.values():
        for (run_id, hosts, test), speed in zip(group.runs, group.speeds().tolist(), strict=True):
            usual = _CPU_TOLERANCE if test.backend == "cpu" else _GPU_TOLERANCE
            yield Evidence(run_id, hosts, test, speed, speed < 1 - (usual if tolerance is None else tolerance))
