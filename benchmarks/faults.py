"""Kills parts of a busy service at seeded moments, and checks that no run is lost, duplicated or stuck.

python -m benchmarks.faults [--faults 60] [--seed 0] [--sqlite] [--own-ray]
"""

import argparse
import os
import random
import time
from collections import Counter
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from tests.support.faults import FaultTrial
from tests.support.servers import (
    postgres_server,
    ray_nodes,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sqlite", action="store_true")
    parser.add_argument("--own-ray", action="store_true")
    arguments = parser.parse_args()
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with ExitStack() as cleanup:
        os.environ["ORCH_HOME"] = home = cleanup.enter_context(TemporaryDirectory())
        postgres = None if arguments.sqlite else cleanup.enter_context(postgres_server())
        os.environ["ORCH_DB_URL"] = postgres.new_database() if postgres else f"{home}/orch.db"
        trial = FaultTrial(arguments.seed, None if arguments.own_ray else cleanup.enter_context(ray_nodes()), postgres)
        kinds = (list(trial.faults) * arguments.faults)[: arguments.faults]
        random.Random(arguments.seed).shuffle(kinds)
        started = time.monotonic()
        runs = trial.run(kinds, longest_pause_s=12)
        causes = Counter(a.cause[:60] for run in runs for a in run.attempts if a.cause)
        print(f"{len(kinds)} faults in {time.monotonic() - started:.0f} s: {dict(Counter(kinds))}")
        print(f"All {len(runs)} runs succeeded exactly once, in {sum(len(run.attempts) for run in runs)} attempts.")
        for cause, count in causes.most_common():
            print(f"{count:4}  {cause}")


if __name__ == "__main__":
    main()
