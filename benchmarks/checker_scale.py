"""How the checker's time and memory grow with a plan's ops. Each figure is from a process of its own.

python -m benchmarks.checker_scale
"""

import gc
import resource
import time

import orch
from benchmarks.process_cost import in_another_process
from tests.support import large_plans

GROWING = {
    "one block repeats a store": (large_plans.repeated_stores, 4_000, 40_000),
    "many blocks store one value": (large_plans.blocks_storing_alike, 4_000, 40_000),
    "many blocks read, meet, and store one value": (large_plans.blocks_reading_then_storing, 1_000, 10_000),
    "a semaphore joins many blocks": (large_plans.wide_join, 2_000, 20_000),
    "blocks hand on in a chain": (large_plans.relay, 1_000, 10_000),
    "many blocks share a port": (large_plans.blocks_sharing_a_port, 1_000, 10_000),
    "ring allreduce": (large_plans.ring_allreduce, 81, 256),
    "recursive-doubling allgather": (large_plans.doubling_allgather, 128, 1024),
}


def measure(build, count: int, repeats: int) -> tuple[int, str, float, int]:
    seconds = []
    for _ in range(repeats):
        plan = build(count)  # anew, since a plan remembers facts about itself
        gc.collect()
        started = time.perf_counter()
        verdict = orch.check(plan).verdict
        seconds.append(time.perf_counter() - started)
    ops = sum(len(block.ops) for block in plan.blocks)
    return ops, verdict, min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    for name, (build, *counts) in GROWING.items():
        rows = [in_another_process(measure, build, count, 3) for count in counts]
        figures = "; ".join(
            f"{ops:,} ops: {verdict} in {seconds:.2f} s, {mib} MiB" for ops, verdict, seconds, mib in rows
        )
        more_ops, more_time = (rows[1][column] / rows[0][column] for column in (0, 2))
        print(f"{name}: {figures}. {more_ops:.1f} times the ops take {more_time:.1f} times as long")


if __name__ == "__main__":
    main()
