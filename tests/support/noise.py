"""A seeded simulation of `compare` on noise that was recorded on an H100."""

import json
import random
import statistics
from typing import NamedTuple

import orch
from orch.analysis.comparison import Timed, judge
from tests.support.samples import FIXTURES

RECORDING = FIXTURES / "h100_noise.json"
TOLERANCE, SLOWDOWN = 0.05, 1.1
Sweep = list[list[list[int]]]  # by size, then by run


class Rates(NamedTuple):
    false_alarms: float
    caught: float  # with every size slower
    caught_at_one_size: float


def read_recording() -> dict[str, Sweep]:
    return json.loads(RECORDING.read_text())


def simulate(sweep: Sweep, trials: int, seed: int = 0) -> Rates:
    """For each size, a trial draws two different recorded runs, and draws their samples anew."""
    chance = random.Random(seed)

    def timed(samples: list[int], factor: float) -> Timed:
        drawn = [factor * sample for sample in chance.choices(samples, k=len(samples))]
        return Timed(orch.Result(size_bytes=1, dtype="", inplace=True, time_us=statistics.median(drawn)), drawn)

    def alarms(slowed: set[int]) -> bool:
        pairs = [
            (timed(before, 1), timed(after, SLOWDOWN if size in slowed else 1))
            for size, runs in enumerate(sweep)
            for before, after in [chance.sample(runs, 2)]
        ]
        overall, sizes = judge(pairs, TOLERANCE)
        return any(each.verdict == "slower" for each in (overall, *sizes))

    everywhere = set(range(len(sweep)))
    cases = (set, lambda: everywhere, lambda: {chance.randrange(len(sweep))})
    return Rates(*(sum(alarms(case()) for _ in range(trials)) / trials for case in cases))
