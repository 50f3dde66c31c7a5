"""Tests what a run needs, on every node."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from orch.agents.agent import Agent
from orch.db.database import Database
from orch.errors import OrchError
from orch.orchestrator.cluster.connection import Cluster
from orch.orchestrator.cluster.group import agent_group
from orch.orchestrator.placement import Placement
from orch.phrases import counted
from orch.plans.algorithms import new_plan
from orch.plans.checker.verdict import examine
from orch.plans.lowering.lower import lower
from orch.records import Node
from orch.runtime.installation import require_cupy
from orch.settings import Settings

_PATIENCE_SECONDS = 20
_TIMEOUT_SECONDS = 120
_TEST_BYTES = 4096


class Diagnosis(NamedTuple):
    check: str
    ok: bool
    detail: str


def diagnose(db: str | os.PathLike[str] | None, address: str | None) -> Iterator[Diagnosis]:
    yield from _attempt("database", lambda: [Database(db).name])
    with Cluster(address) as cluster:
        try:
            nodes = cluster.nodes()
            if cluster.owned and nodes[0].gpus:
                require_cupy()
            cluster.connect()
        except OrchError as error:
            yield Diagnosis("cluster", False, str(error))
            return
        origin = "started by orch" if cluster.owned else "joined"
        gpus = sum(node.gpus for node in nodes)
        yield Diagnosis("cluster", True, f"{origin}, with {counted(len(nodes), 'node')} and {counted(gpus, 'GPU')}")
        for node in nodes:
            if node.gpus or node.cpus:
                name = f"node {node.host} {node.id[:8]}".strip()
                yield from _attempt(name, partial(_exercise, [node], node.gpus))
        gpu_nodes = [node for node in nodes if node.gpus]
        if len(peers := gpu_nodes or [node for node in nodes if node.cpus]) > 1:
            yield from _attempt("between nodes", lambda: _exercise(peers, min(1, gpus))[-1:])


def _attempt(check: str, work: Callable[[], list[str]]) -> list[Diagnosis]:
    try:
        return [Diagnosis(check, True, detail) for detail in work()]
    except OrchError as error:
        return [Diagnosis(check, False, str(error))]


def _exercise(nodes: list[Node], gpus_each: int) -> list[str]:
    """Runs a small allreduce over these nodes, and describes what it ran on."""
    agents = [node for node in nodes for _ in range(gpus_each or 1)]
    ranks_each = 2 if len(agents) == 1 else 1
    placement = Placement("cuda" if gpus_each else "cpu", tuple((node, ranks_each) for node in agents))
    plan = new_plan("allreduce", len(placement.agent_of_rank), "direct")
    with agent_group(placement, _PATIENCE_SECONDS) as group:
        group.call(Agent.load, lower(plan, group.topology, examine(plan)))
        settings = Settings(iters=1, warmup=0, timeout=_TIMEOUT_SECONDS)
        measurement, *_ = group.measure(plan, _TEST_BYTES, settings, _PATIENCE_SECONDS, settings.timeout)
    if measurement.wrong:
        raise OrchError(f"A test allreduce gave a wrong result: {measurement.fault}.")
    lines = [group.software]
    lines += [
        f"{gpu.model}, {gpu.memory_bytes >> 20:,} MiB, {gpu.uuid}" for agent in group.agents if (gpu := agent.gpu)
    ]
    islands = len(set(group.topology.island_of_agent))
    if len(nodes) == 1 and gpus_each > 1:
        lines.append("all GPUs have peer access" if islands == 1 else f"peer access forms {islands} separate islands")
    means = (
        "on the CPU back end, with no GPU" if not gpus_each else "through NCCL" if islands > 1 else "in CUDA kernels"
    )
    return [*lines, f"a test allreduce of {plan.ranks} ranks was right {means}"]
