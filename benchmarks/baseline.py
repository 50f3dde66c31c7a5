"""16 rows of real plans through MSCCL++'s executor and through orch, in one run, with all ranks on one GPU.

    ORCH_PLAN_CORPUS=DIR python -m benchmarks.baseline [--mscclpp CHECKOUT] [--json] [MODE...]

apart      like for like: the plan's own blocks and threads, a launch for each rank, each after another kernel
separate   the same, back to back
own        back to back, and orch has one launch for all ranks
tuned      the same after `orch tune`, timed afresh by `orch submit --tuned`. MSCCL++ has no tuning.

CHECKOUT is one of MSCCL++, and by default ORCH_MSCCLPP.
"""

import argparse
import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import orch
from orch.settings import Geometry
from orch.sizes import format_size, parse_size
from orch.tuning.candidates import Candidate
from tests.support.in_process import KEEP_STREAMS_CONCURRENT

MODES = ("apart", "separate", "own", "tuned")
ROWS = {
    "checkedin_allreduce": ("4K", "1M", "256M"),
    "checkedin_allreduce_packet": ("4K", "1M"),
    "allreduce_n8": ("4K", "1M", "256M"),
    "allreduce_pkt_n8": ("4K", "1M"),
    "alltoall_n8": ("64K", "256M"),
    "allgather_ring_n4": ("64K", "256M"),
    "allgather_pkt_n8": ("4K", "1M"),
}
Timings = list[tuple[float, str]]  # each with the settings that a tuning chose


def untuned(plan: orch.Plan, sizes: list[int], mode: str) -> Timings:
    from benchmarks.side_by_side import time_orch, timing

    work = [(Candidate(plan.name, plan, Geometry()), size, timing(size, mode == "apart")) for size in sizes]
    return [(time_us, "") for time_us in time_orch(work, one_launch=mode == "own")]


def tuned(plan: orch.Plan, sizes: list[int], db: Path) -> Timings:
    request = {"sizes": sizes, "backend": "cuda", "share": True, "db": db}
    orch.tune(plan, packet="ll16", **request)
    run = orch.submit(plan, tuned=True, **request)
    if run.state != "succeeded":
        raise SystemExit(run.error)
    return [(result.time_us, result.candidate.split("/", 1)[1]) for result in run.results]


def rows(modes: list[str], checkout: Path, corpus: Path) -> Iterator[dict[str, object]]:
    import cupy

    from benchmarks.drivers import mscclpp
    from benchmarks.side_by_side import time_peers, timing

    peers = functools.partial(
        mscclpp.peers, mscclpp.load(mscclpp.build(checkout, cupy.cuda.Device().compute_capability))
    )
    plans = {name: orch.load(corpus / "v2" / f"{name}.json") for name in ROWS}

    @functools.cache
    def peer_us(name: str, size: int, apart: bool) -> float:
        return min(time_peers(plans[name], size, timing(size, apart), peers).values())

    def of_mode(mode: str, ours: Callable[[orch.Plan, list[int]], Timings]) -> Iterator[dict[str, object]]:
        for name, plan in plans.items():
            sizes = list(map(parse_size, ROWS[name]))
            for size, (time_us, settings) in zip(sizes, ours(plan, sizes), strict=True):
                theirs = peer_us(name, size, mode == "apart")
                times = {"peer_us": theirs, "time_us": time_us, "speedup": theirs / time_us}
                yield {"mode": mode, "plan": name, "size": format_size(size), **times, "settings": settings}

    for mode in (mode for mode in modes if mode != "tuned"):
        yield from of_mode(mode, functools.partial(untuned, mode=mode))
    if "tuned" in modes:
        from orch.orchestrator.cluster.connection import Cluster

        with TemporaryDirectory() as folder, Cluster() as cluster:
            cluster.connect()
            yield from of_mode("tuned", functools.partial(tuned, db=Path(folder, "orch.db")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", nargs="*", metavar="MODE")
    parser.add_argument("--mscclpp", type=Path, default=os.environ.get("ORCH_MSCCLPP"))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.modes) <= set(MODES) or "ORCH_PLAN_CORPUS" not in os.environ or not arguments.mscclpp:
        parser.error(f"set ORCH_PLAN_CORPUS, name a checkout of MSCCL++, and choose modes from {', '.join(MODES)}")
    os.environ.update(KEEP_STREAMS_CONCURRENT)
    from benchmarks.side_by_side import print_summary

    speedups = defaultdict(list)
    for row in rows(arguments.modes or MODES, arguments.mscclpp, Path(os.environ["ORCH_PLAN_CORPUS"])):
        speedups[row["mode"]].append(row["speedup"])
        line = "{mode:<9}{plan:<28}{size:>5}{peer_us:>9.2f} us{time_us:>9.2f} us{speedup:>6.2f}x  {settings}"
        print(json.dumps(row) if arguments.json else line.format(**row).rstrip(), flush=True)
    for mode, ratios in speedups.items():
        print_summary(f"MSCCL++'s time over orch's, {mode}", ratios)


if __name__ == "__main__":
    main()
