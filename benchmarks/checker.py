"""The checker's time and memory. Reading the plan is included, and Python's start is not.

ORCH_PLAN_CORPUS=DIR python -m benchmarks.checker
"""

import os
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import orch
from orch.plans.algorithms import ALGORITHMS


def seconds_to_check(path: Path, size: str | None = None) -> float:
    started = time.perf_counter()
    orch.check(path, size)
    return time.perf_counter() - started


def main() -> None:
    corpus = Path(os.environ["ORCH_PLAN_CORPUS"])
    times = {path: seconds_to_check(path) for path in sorted(corpus.glob("*/*.json"))}
    slowest = max(times, key=times.get)
    print(f"{len(times)} samples: {sum(times.values()):.1f} s. The slowest, {slowest.name}: {times[slowest]:.2f} s")
    pipeline = corpus / "v2" / "alltoall_pipeline_n16.json"
    by_size = ", ".join(f"{size} {seconds_to_check(pipeline, size):.2f} s" for size in ("4K", "64M", "4G", "1T"))
    print(f"{pipeline.name} by size: {by_size}")
    with TemporaryDirectory() as folder:
        times = {}
        for algorithm in ALGORITHMS:
            plan = orch.new_plan(algorithm.collective, 64, algorithm.name)
            (path := Path(folder, plan.name)).write_bytes(plan.source)
            times[plan.name] = seconds_to_check(path)
    slowest = max(times, key=times.get)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"The slowest 64-rank built-in, {slowest}: {times[slowest]:.1f} s. Peak memory of all this: {peak_mib} MiB")


if __name__ == "__main__":
    main()
