"""Many launches on changing data, with blocks delayed at random, comparing every element of each.

ORCH_PLAN_CORPUS=DIR python -m benchmarks.soak [LAUNCHES]
"""

import os
import sys
import time
from pathlib import Path

import orch
from orch.settings import Geometry
from tests.support.in_process import KEEP_STREAMS_CONCURRENT
from tests.support.soak import wrong_elements

# A packet plan, a signal plan, and a pipeline at three rounds.
PLANS = {"allreduce_pkt_n8": 1 << 16, "allreduce_n8": 1 << 16, "alltoall_pipeline_n2": 5 << 20}


def main() -> None:
    os.environ.update(KEEP_STREAMS_CONCURRENT)
    launches = int(sys.argv[1]) if sys.argv[1:] else 100_000
    total = 0
    for name, size in PLANS.items():
        plan = orch.load(Path(os.environ["ORCH_PLAN_CORPUS"], "v2", f"{name}.json"))
        started = time.perf_counter()
        wrong = wrong_elements(plan, size, launches, True, Geometry(256, 8 if plan.pipelines else 2))
        print(
            f"{name}: {launches:,} launches, {wrong} wrong elements, {time.perf_counter() - started:.0f} s", flush=True
        )
        total += wrong
    sys.exit(total > 0)


if __name__ == "__main__":
    main()
