"""The built-in algorithms, written on the public builder."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from orch.errors import UsageError
from orch.plans.algorithms import allgather, allreduce, permutations, reducescatter, rooted
from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder
from orch.plans.collectives import require_collective
from orch.plans.ir import Plan

MOST_RANKS = 64


class Algorithm(NamedTuple):
    collective: str
    name: str
    write: Callable[[Ranks], Builder]
    summary: str


ALGORITHMS = (
    Algorithm("allreduce", "direct", allreduce.direct, "reduce-scatter plus allgather, straight through peer memory"),
    Algorithm("allreduce", "pull", allreduce.pull, "one round: each rank loads every input, and sums it all"),
    Algorithm("allreduce", "oneshot", allreduce.oneshot, "one round of packets"),
    Algorithm("allreduce", "twoshot", allreduce.twoshot, "reduce-scatter plus allgather, as packets"),
    Algorithm("allreduce", "ring", allreduce.ring, "twice round a ring"),
    Algorithm("allreduce", "hierarchical", allreduce.hierarchical, "within nodes, then between them (--nodes)"),
    Algorithm("allgather", "direct", allgather.direct, "stores into every peer's output"),
    Algorithm("allgather", "pull", allgather.pull, "loads from every peer's input"),
    Algorithm("allgather", "packet", allgather.packet, "one round of packets"),
    Algorithm("allgather", "ring", allgather.ring, "once round a ring"),
    Algorithm("reducescatter", "direct", reducescatter.direct, "loads from every peer's input"),
    Algorithm("reducescatter", "packet", reducescatter.packet, "one round of packets"),
    Algorithm("reducescatter", "ring", reducescatter.ring, "once round a ring"),
    Algorithm("alltoall", "direct", permutations.alltoall_direct, "stores into every peer's output"),
    Algorithm("alltoall", "packet", permutations.alltoall_packet, "one round of packets"),
    Algorithm("sendrecv", "direct", permutations.sendrecv, "stores into the next rank's output"),
    Algorithm("sendrecv", "staged", permutations.sendrecv_staged, "stores into the next rank's scratch"),
    Algorithm("sendrecv", "packet", partial(permutations.sendrecv_staged, via="packet"), "one round of packets"),
    Algorithm("broadcast", "direct", rooted.broadcast_direct, "each peer gets a chunk and stores it to the rest"),
    Algorithm("broadcast", "packet", rooted.broadcast_packet, "one round of packets"),
    Algorithm("reduce", "direct", rooted.reduce_direct, "each rank sums a chunk and stores it to the root"),
    Algorithm("reduce", "staged", rooted.reduce_staged, "the same, through the root's scratch"),
    Algorithm("reduce", "packet", rooted.reduce_packet, "one round of packets"),
    Algorithm("gather", "direct", rooted.gather, "stores into the root's output"),
    Algorithm("gather", "pull", rooted.gather_pull, "the root loads from every input"),
    Algorithm("gather", "packet", partial(rooted.gather, via="packet"), "one round of packets"),
    Algorithm("scatter", "direct", rooted.scatter, "stores into every rank's output"),
    Algorithm("scatter", "packet", partial(rooted.scatter, via="packet"), "one round of packets"),
)


def algorithms_for(collective: str) -> dict[str, Algorithm]:
    name = require_collective(collective)
    return {algorithm.name: algorithm for algorithm in ALGORITHMS if algorithm.collective == name}


def usually_in_place(collective: str, algo: str = "direct") -> bool:
    return collective in ("allreduce", "allgather", "broadcast") and algo != "pull"


def new_plan(
    collective: str,
    gpus: int,
    algo: str | None = None,
    nodes: int | None = None,
    *,
    root: int = 0,
    inplace: bool | None = None,
) -> Plan:
    """A built-in plan, by default in its usual form. Its JSON is its `source`."""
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
    algorithm = choices[name]
    if inplace and algorithm.collective == "sendrecv":
        raise UsageError("A sendrecv plan always has two buffers, so it has no form in place. Leave that out.")
    usual = usually_in_place(algorithm.collective, name)
    inplace = usual if inplace is None else bool(inplace)
    builder = algorithm.write(Ranks(algorithm.collective, gpus, nodes, root, inplace))
    shape = f"{nodes}x{gpus // nodes}" if name == "hierarchical" else f"n{gpus}"
    form = "" if inplace == usual else "_in" if inplace else "_out"
    builder.name = f"{algorithm.collective}_{name}_{shape}{f'_root{root}' if root else ''}{form}"
    return builder.plan()


def single_rank_plan(collective: str) -> Plan:
    """On one rank, every collective is a copy."""
    b = Ranks(collective, 1, 1, 0, inplace=False).builder(name=f"{collective}_copy_n1")
    b.copy(b.input[0], b.output[0])
    return b.plan()


def namesake(plan: Plan, inplace: bool) -> Plan | None:
    """Today's built-in of the algorithm that a plan's name stands for."""
    pattern = rf"{re.escape(plan.collective)}_([a-z]+)_(?:n\d+|(\d{{1,4}})x\d+)(?:_root\d+)?(?:_in|_out)?"
    with suppress(UsageError):
        if match := re.fullmatch(pattern, plan.name):
            return new_plan(plan.collective, plan.ranks, match[1], int(match[2] or 1), root=plan.root, inplace=inplace)
    return None


def is_outdated(plan: Plan) -> bool:
    """Whether it has the name of a built-in, and other content."""
    today = namesake(plan, plan.inplace)
    return today is not None and today.name == plan.name and today.digest != plan.digest


def tune_again(name: str) -> str:
    return f"{name} has changed since it was tuned, and the results are of its earlier form. Tune it again."
