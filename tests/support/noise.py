"""A seeded simulation of `compare` on noise that was recorded on an H100."""

import json
import random
import statistics
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import NamedTuple

import orch
from orch.analysis.comparison import Timed, judge
from tests.support.samples import FIXTURES

RECORDING = FIXTURES / "h100_noise.json"
HELD_OUT = FIXTURES / "h100_noise_held_out.json"  # recorded after the noise model was fitted
TOLERANCE, SLOWDOWN, SLOWDOWN_IN_A_SET, PAIRS_IN_A_SET = 0.05, 1.1, 1.2, 200
Sweep = list[list[list[int]]]  # by size, then by run


class Rates(NamedTuple):
    false_alarms: float
    caught: float  # with every size slower
    caught_at_one_size: float


def read_recording(path: Path = RECORDING) -> dict[str, Sweep]:
    return json.loads(path.read_text())


def _alarms(sweep: Sweep, chance: random.Random, slowed: Container[int], by: float, among: int) -> bool:
    """For each size, it draws two different recorded runs, and draws their samples anew."""

    def timed(samples: list[int], factor: float) -> Timed:
        drawn = [factor * sample for sample in chance.choices(samples, k=len(samples))]
        return Timed(orch.Result(size_bytes=1, dtype="", inplace=True, time_us=statistics.median(drawn)), drawn)

    pairs = [
        (timed(before, 1), timed(after, by if size in slowed else 1))
        for size, runs in enumerate(sweep)
        for before, after in [chance.sample(runs, 2)]
    ]
    overall, sizes = judge(pairs, TOLERANCE, among)
    return any(each.verdict == "slower" for each in (overall, *sizes))


def simulate_sets(sweeps: list[Sweep], trials: int, seed: int = 0) -> tuple[float, float]:
    """As `compare --tags` does: the rate of false alarms, and of catching one slower pair."""
    chance = random.Random(seed)

    def alarms(by: float) -> bool:
        return _alarms(sweep := chance.choice(sweeps), chance, range(len(sweep)), by, PAIRS_IN_A_SET)

    false_alarms = sum(any(alarms(1) for _ in range(PAIRS_IN_A_SET)) for _ in range(trials))
    return false_alarms / trials, statistics.mean(alarms(SLOWDOWN_IN_A_SET) for _ in range(max(100, trials)))


def simulate(sweep: Sweep, trials: int, seed: int = 0) -> Rates:
    alarms = partial(_alarms, sweep, chance := random.Random(seed), by=SLOWDOWN, among=1)
    everywhere = set(range(len(sweep)))
    cases = (set, lambda: everywhere, lambda: {chance.randrange(len(sweep))})
    return Rates(*(sum(alarms(case()) for _ in range(trials)) / trials for case in cases))
