"""The built-in algorithms. Each is written as v2 JSON and read back, like any other plan."""

from collections.abc import Callable
from typing import NamedTuple

from orch.errors import UsageError
from orch.plans.algorithms import allgather, allreduce, permutations, reducescatter
from orch.plans.algorithms.builder import Lane
from orch.plans.collectives import COLLECTIVES, require_collective
from orch.plans.formats.loader import parse_plan
from orch.plans.formats.v2_writer import write_v2
from orch.plans.ir import USER_BUFFERS, Buffer, Plan, RankSpec, Share, Transfer

MOST_RANKS = 64
_MOST_LANES = 8
_LANES_IN_ALL = 128  # so that a plan's ranks can share one GPU


class Algorithm(NamedTuple):
    collective: str
    name: str
    write: Callable[[Lane], None]
    summary: str


ALGORITHMS = (
    Algorithm("allreduce", "direct", allreduce.direct, "reduce-scatter plus allgather, straight through peer memory"),
    Algorithm("allreduce", "oneshot", allreduce.oneshot, "one round of packets; ranks may round a sum differently"),
    Algorithm("allreduce", "twoshot", allreduce.twoshot, "reduce-scatter plus allgather, as packets"),
    Algorithm("allreduce", "ring", allreduce.ring, "twice round a ring"),
    Algorithm("allreduce", "hierarchical", allreduce.hierarchical, "within nodes, then between them (--nodes)"),
    Algorithm("allgather", "direct", allgather.direct, "stores into every peer's output"),
    Algorithm("allgather", "packet", allgather.packet, "one round of packets"),
    Algorithm("allgather", "ring", allgather.ring, "once round a ring"),
    Algorithm("reducescatter", "direct", reducescatter.direct, "loads from every peer's input"),
    Algorithm("reducescatter", "packet", reducescatter.packet, "one round of packets"),
    Algorithm("reducescatter", "ring", reducescatter.ring, "once round a ring"),
    Algorithm("alltoall", "direct", permutations.alltoall_direct, "stores into every peer's output"),
    Algorithm("alltoall", "packet", permutations.alltoall_packet, "one round of packets"),
    Algorithm("sendrecv", "direct", permutations.sendrecv, "stores into the next rank's output"),
)


def algorithms_for(collective: str) -> dict[str, Algorithm]:
    name = require_collective(collective)
    return {algorithm.name: algorithm for algorithm in ALGORITHMS if algorithm.collective == name}


def new_plan(collective: str, gpus: int, algo: str | None = None, nodes: int | None = None) -> Plan:
    """A built-in plan. Its JSON is its `source`."""
    choices = algorithms_for(collective)
    name = (algo or ("hierarchical" if (nodes or 1) > 1 and "hierarchical" in choices else "direct")).lower()
    if name not in choices:
        raise UsageError(f"{collective} has no algorithm {algo!r}. Use one of {', '.join(choices)}.")
    if not 2 <= gpus <= MOST_RANKS:
        raise UsageError(f"--gpus is {gpus}. Built-in algorithms take from 2 to {MOST_RANKS} ranks.")
    if nodes is None:
        nodes = next(count for count in range(2, gpus + 1) if gpus % count == 0) if name == "hierarchical" else 1
    if nodes < 1 or gpus % nodes:
        raise UsageError(f"{gpus} ranks do not spread evenly over {nodes} nodes. Give a --nodes that divides --gpus.")
    plan = _build(choices[name], gpus, nodes)
    return parse_plan(write_v2(plan), plan.name)


def single_rank_plan(collective: str) -> Plan:
    """On one rank, every collective is a copy."""
    copy = Algorithm(collective, "copy", lambda lane: lane.copy(lane.input(), lane.output()), "")
    return parse_plan(write_v2(_build(copy, 1, 1)), collective)


def _build(algorithm: Algorithm, ranks: int, nodes: int) -> Plan:
    count = min(_MOST_LANES, _LANES_IN_ALL // ranks)
    lanes = [Lane(rank, ranks, nodes, Share(position, count)) for rank in range(ranks) for position in range(count)]
    for lane in lanes:
        algorithm.write(lane)
    blocks = tuple(block for lane in lanes for block in lane.blocks())
    lengths = dict.fromkeys(Buffer, 0)
    for move in (move for block in blocks for op in block.ops if isinstance(op, Transfer) for move in op.moves):
        for _, buffer, chunk in move.operands:
            lengths[buffer] = max(lengths[buffer], chunk + move.chunks)
    collective = COLLECTIVES[algorithm.collective]
    per_part = max(lengths[buffer] // collective.parts(buffer, ranks) for buffer in USER_BUFFERS)
    inputs, outputs = (per_part * collective.parts(buffer, ranks) for buffer in USER_BUFFERS)
    shape = f"{nodes}x{ranks // nodes}" if algorithm.name == "hierarchical" else f"n{ranks}"
    return Plan(
        name=f"{collective.name}_{algorithm.name}_{shape}",
        collective=collective.name,
        inplace=not (lengths[Buffer.INPUT] and lengths[Buffer.OUTPUT]),
        specs=(RankSpec(inputs, outputs, lengths[Buffer.SCRATCH] + lengths[Buffer.PACKETS]),) * ranks,
        blocks=blocks,
        protocol="LL" if lengths[Buffer.PACKETS] else "Simple",
        double_scratch=bool(lengths[Buffer.PACKETS]),
    )
