"""From the agents' samples to a result, in the terms of nccl-tests."""

import statistics

import numpy as np
from msgspec.structs import replace

from orch.agents.measure import Measurement
from orch.plans.collectives import collective_of, shared_buffer
from orch.plans.program import Program
from orch.records import Result


def summarise(program: Program, size: int, dtype: str, measurement: Measurement, gpus_used: int) -> Result:
    plan = program.plan
    bus_factor = collective_of(plan).bus_factor(plan.ranks)

    def gigabytes_per_second(time_us: float) -> float:
        return size / time_us / 1000

    result = Result(
        size_bytes=size,
        dtype=dtype,
        inplace=shared_buffer(plan) is not None,
        wrong=measurement.wrong,
        threads=measurement.threads,
        exchanges=len(program.exchanges),
        crossing_bytes=measurement.crossing_bytes,
    )
    if measurement.wrong:
        return result
    time_us = measurement.time_us
    result = replace(
        result,
        time_us=time_us,
        p99_us=float(np.percentile(measurement.slowest_us, 99)),
        algbw_gbps=gigabytes_per_second(time_us),
        busbw_gbps=gigabytes_per_second(time_us) * bus_factor,
        samples=len(measurement.slowest_us),
        launches_per_sample=measurement.launches_per_sample,
        agent_times_us=tuple(map(statistics.median, measurement.samples_us)),
    )
    if not measurement.nccl or measurement.nccl.wrong:
        return result
    nccl_us = measurement.nccl.time_us
    return replace(
        result,
        nccl_time_us=nccl_us,
        nccl_busbw_gbps=gigabytes_per_second(nccl_us) * bus_factor,
        speedup=nccl_us / time_us if gpus_used == plan.ranks else None,
    )
