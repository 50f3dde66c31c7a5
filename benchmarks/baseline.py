"""The 16 rows on which MSCCL++'s executor was measured, with all ranks on one GPU.

    ORCH_PLAN_CORPUS=DIR python -m benchmarks.baseline [--json] [MODE...]

own        one launch for all ranks, with the plan's own blocks and threads
separate   the same geometry, with one launch and stream for each rank and system scope, as separate GPUs run it
tuned      the plan after `orch tune`, timed afresh by `orch submit --tuned`
built-in   the best built-in algorithm for the row's collective and rank count, against the floor
"""

import argparse
import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import orch
from orch.plans.lowering.program import Topology
from orch.settings import Settings
from orch.sizes import parse_size
from tests.support.in_process import KEEP_STREAMS_CONCURRENT, measure_in_process

MODES = ("own", "separate", "tuned", "built-in")


class Row(NamedTuple):
    plan: str
    size: str
    upstream_us: float  # MSCCL++ 1f5f065d on an H100, float16, LL16
    floor_us: float  # the best plain kernel for the collective on that card, with no plan and no waits


ROWS = (
    Row("checkedin_allreduce", "4K", 5.53, 1.22),
    Row("checkedin_allreduce", "1M", 8.13, 1.95),
    Row("checkedin_allreduce", "256M", 876.2, 355.8),
    Row("checkedin_allreduce_packet", "4K", 3.60, 1.22),
    Row("checkedin_allreduce_packet", "1M", 58.06, 1.95),
    Row("allreduce_n8", "4K", 9.90, 1.37),
    Row("allreduce_n8", "1M", 12.42, 4.07),
    Row("allreduce_n8", "256M", 1584.0, 1430.5),
    Row("allreduce_pkt_n8", "4K", 7.75, 1.37),
    Row("allreduce_pkt_n8", "1M", 30.89, 4.07),
    Row("alltoall_n8", "64K", 9.74, 1.49),
    Row("alltoall_n8", "256M", 2676.1, 1421.0),  # the floor out of place, as the built-in runs
    Row("allgather_ring_n4", "64K", 7.07, 1.35),
    Row("allgather_ring_n4", "256M", 587.7, 367.8),
    Row("allgather_pkt_n8", "4K", 4.39, 1.31),
    Row("allgather_pkt_n8", "1M", 21.89, 3.18),
)
Timing = tuple[Row, float, str]


def untuned(plans: dict[str, orch.Plan], separate: bool) -> Iterator[Timing]:
    for row in ROWS:
        plan = plans[row.plan]
        apart = Topology(tuple(range(plan.ranks)), (0,) * plan.ranks)
        (measurement,) = measure_in_process(
            plan, [parse_size(row.size)], Settings(), "cuda", apart if separate else None
        )
        if measurement.wrong:
            raise SystemExit(f"{row.plan} at {row.size}: {measurement.fault}")
        yield row, measurement.time_us, f"t{measurement.threads}"


def tuned(plans: dict[str, orch.Plan], db: Path) -> Iterator[Timing]:
    for name, plan in plans.items():
        rows = [row for row in ROWS if row.plan == name]
        request = {"sizes": [row.size for row in rows], "backend": "cuda", "share": True, "db": db}
        orch.tune(plan, packet="ll16", **request)
        run = orch.submit(plan, tuned=True, **request)
        if run.state != "succeeded":
            raise SystemExit(run.error)
        for row, result in zip(rows, run.results, strict=True):
            yield row, result.time_us, result.candidate.split("/", 1)[1]


def built_in(plans: dict[str, orch.Plan], db: Path) -> Iterator[Timing]:
    shape = {row: (plans[row.plan].collective, plans[row.plan].ranks) for row in ROWS}
    for collective, ranks in dict.fromkeys(shape.values()):
        rows = [row for row in ROWS if shape[row] == (collective, ranks)]
        sizes = [row.size for row in rows]
        tuning = orch.tune(collective, gpus=ranks, sizes=sizes, packet="ll16", backend="cuda", share=True, db=db)
        yield from ((row, tuning.best(row.size).time_us, tuning.best(row.size).candidate) for row in rows)


def report(mode: str, timings: Iterator[Timing], gpu: str, as_json: bool) -> None:
    ratio_name = "times_floor" if mode == "built-in" else "speedup"
    ratios = []
    for row, time_us, settings in timings:
        ratios.append(time_us / row.floor_us if mode == "built-in" else row.upstream_us / time_us)
        record = {"mode": mode, **row._asdict(), "time_us": time_us, ratio_name: ratios[-1], "settings": settings}
        line = f"{mode:<9}{row.plan:<28}{row.size:>5}{time_us:>10.2f} us  {ratio_name} {ratios[-1]:5.2f}  {settings}"
        print(json.dumps(record) if as_json else line, flush=True)
    summary = {"geometric_mean": statistics.geometric_mean(ratios), "least": min(ratios), "most": max(ratios)}
    line = f"{mode} on {gpu}: " + ", ".join(f"{name} {value:.2f}" for name, value in summary.items())
    print(json.dumps({"mode": mode, "gpu": gpu, **summary}) if as_json else line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", nargs="*", metavar="MODE")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.modes) <= set(MODES) or "ORCH_PLAN_CORPUS" not in os.environ:
        parser.error(f"set ORCH_PLAN_CORPUS, and choose modes from {', '.join(MODES)}")
    os.environ.update(KEEP_STREAMS_CONCURRENT)
    import cupy

    from orch.orchestrator.cluster.connection import Cluster

    gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    plans = {row.plan: orch.load(Path(os.environ["ORCH_PLAN_CORPUS"], "v2", f"{row.plan}.json")) for row in ROWS}
    with TemporaryDirectory() as folder, Cluster() as cluster:
        for mode in arguments.modes or MODES:
            if mode in ("own", "separate"):
                timings = untuned(plans, mode == "separate")
            else:
                cluster.connect()
                timings = (tuned if mode == "tuned" else built_in)(plans, Path(folder, "orch.db"))
            report(mode, timings, gpu, arguments.json)


if __name__ == "__main__":
    main()
