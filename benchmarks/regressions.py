"""How often `compare` catches a slowdown, and how often it cries wolf, in a seeded simulation on recorded GPU noise.

python -m benchmarks.regressions [--db FILE [--save]]

The recording is of several plans, each submitted many times over one sweep. The noise model was fitted to one, and the
other was held out. `--db` reads a new held-out one from such runs.
"""

import argparse
import json
import statistics
from collections import defaultdict

import orch
from orch.db.database import Database
from orch.db.history import samples_of
from tests.support.noise import HELD_OUT, Sweep, read_recording, simulate, simulate_sets

_UNITS = 10_000  # samples are kept as whole ten-thousandths of their size's median


def recording_of(db: str) -> dict[str, Sweep]:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db")
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    held_out = recording_of(arguments.db) if arguments.db else read_recording(HELD_OUT)
    if arguments.save:
        HELD_OUT.write_text(json.dumps(held_out, separators=(",", ":")) + "\n")
    for name, recording in (("fitted", read_recording()), ("held out", held_out)):
        for plan, sweep in recording.items():
            rates = simulate(sweep, 2000)
            print(
                f"{name}: {plan}, {len(sweep)} sizes from {len(sweep[0])} runs: {rates.false_alarms:.2%} false alarms. "
                f"10% slower is caught {rates.caught:.1%} of the time, {rates.caught_at_one_size:.1%} if at one size."
            )
        false_alarms, caught = simulate_sets(list(recording.values()), 200)
        print(f"{name}: in 200 pairs, {false_alarms:.1%} false alarms. One 20% slower is caught {caught:.1%}.")


if __name__ == "__main__":
    main()
