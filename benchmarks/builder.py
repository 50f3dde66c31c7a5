"""How long the examples take to build and to check on 64 ranks. Python's start is not included.

python -m benchmarks.builder
"""

import time

import orch
from tests.support.samples import ALGORITHM_FILES

RANKS = 64


def main() -> None:
    for path in ALGORITHM_FILES:
        started = time.perf_counter()
        plan = orch.load(path, gpus=RANKS)
        built = time.perf_counter()
        verdict = orch.check(plan).verdict
        checked = time.perf_counter()
        ops = sum(len(block.ops) for block in plan.blocks)
        print(f"{path.name}: {ops:,} ops built in {built - started:.2f} s, {verdict} in {checked - built:.2f} s")


if __name__ == "__main__":
    main()
