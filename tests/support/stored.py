"""Runs written straight to the database, by the code that real ones go through."""

import statistics

import orch
from orch import processes
from orch.db.creation import NewRun, create_started
from orch.db.database import Database
from orch.db.recording import RunWriter
from orch.db.values import Sampled
from orch.records import AgentInfo, Gpu
from orch.settings import Settings
from tests.support.samples import FAMILIES


def agents_on(host="node0", model="NVIDIA H100", driver="580.1"):
    gpus = [Gpu(model, f"GPU-{rank}", 1, driver) for rank in range(2)]
    common = {"host": host, "node": host, "versions": {"nccl": "2.28.9"}, "nccl_settings": {}}
    return [AgentInfo(gpu=gpu, ranks=(rank,), **common) for rank, gpu in enumerate(gpus)]


def start(plan=FAMILIES["put"], tags=(), **settings):
    database = Database()
    new = NewRun(plan, Settings(**settings), tags)
    return RunWriter(database, create_started(database, new, "cuda", processes.identify()))


def row(position, size, time_us, scatter=0.001):
    samples = [time_us * (1 + scatter * (step - 10) / 10) for step in range(21)]
    by_agent = [samples, [0.9 * sample for sample in samples]]
    result = orch.Result(
        size_bytes=size,
        dtype="float16",
        inplace=True,
        time_us=time_us,
        p99_us=max(samples),
        algbw_gbps=size / time_us / 1000,
        busbw_gbps=size / time_us / 2000,
        samples=21,
        agent_times_us=tuple(map(statistics.median, by_agent)),
    )
    return Sampled(position, result, by_agent)


def store(times, agents=None, scatter=0.001, state="succeeded", **options):
    """`times` are microseconds by size. Returns the run's id."""
    writer = start(**options)
    writer.placed(agents or agents_on(), "a setting")
    writer.add_results([row(position, *each, scatter) for position, each in enumerate(times.items())], [])
    writer.finish([], state, None if state == "succeeded" else "It broke.")
    return writer.run_id
