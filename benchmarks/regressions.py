"""How often `compare` catches a slowdown, and how often it cries wolf, in a seeded simulation on recorded GPU noise.

python -m benchmarks.regressions [--db FILE [--save]]

The recording is of several plans, each submitted many times over one sweep. `--db` reads another from such runs.
"""

import argparse
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import orch
from orch.analysis.comparison import Timed, judge
from orch.db.database import Database
from orch.db.history import samples_of

RECORDING = Path(__file__).with_name("h100_noise.json")
TOLERANCE, SLOWDOWN = 0.05, 1.1
_UNITS = 10_000  # samples are kept as whole ten-thousandths of their size's median
Sweep = list[list[list[int]]]  # by size, then by run


class Rates(NamedTuple):
    false_alarms: float
    caught: float  # with every size slower
    caught_at_one_size: float


def read_recording(db: str | None = None) -> dict[str, Sweep]:
    if not db:
        return json.loads(RECORDING.read_text())
    plans: dict[str, dict[int, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for run in orch.runs(state="succeeded", db=db):
        for result, by_agent in zip(run.results, samples_of(Database(db), run), strict=True):
            plans[run.plan][result.size_bytes].append([max(each) for each in zip(*by_agent, strict=True)])
    return {
        plan: [
            [[round(_UNITS * sample / median) for sample in samples] for samples in runs]
            for runs in sizes.values()
            for median in [statistics.median(map(statistics.median, runs))]
        ]
        for plan, sizes in plans.items()
    }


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db")
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    recording = read_recording(arguments.db)
    if arguments.save:
        RECORDING.write_text(json.dumps(recording, separators=(",", ":")) + "\n")
    for plan, sweep in recording.items():
        rates = simulate(sweep, 2000)
        print(
            f"{plan}, {len(sweep)} sizes from {len(sweep[0])} runs: {rates.false_alarms:.2%} false alarms. "
            f"10% slower is caught {rates.caught:.1%} of the time, {rates.caught_at_one_size:.1%} if at one size."
        )


if __name__ == "__main__":
    main()
