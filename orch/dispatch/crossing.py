"""Ranks the built-ins for a group of several islands by their cost. The model orders them, and predicts nothing."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from orch.dispatch.cost import LINK_GBPS, NETWORK_GBPS, cost_of, on_own_gpus
from orch.plans.ir import Buffer, Plan
from orch.plans.layout import message_chunks

_EXCHANGE_US, _MESSAGE_US, _ROUND_US, _LAUNCH_US = 20, 1, 2, 3
_MEMORY_GBPS = 1500  # of a copy within a GPU
_SAMPLE_CHUNK_BYTES = 1 << 20


class _Model(NamedTuple):
    fixed_us: float
    us_per_byte: float
    reached_by_peers: frozenset[Buffer]


_models: dict[tuple[str, tuple[int, ...]], _Model] = {}


def cheapest(plans: Iterable[Plan], islands: tuple[int, ...], size: int, reachable: frozenset[Buffer]) -> Plan:
    """Of equals, the first."""
    plans = list(plans)
    return min(plans, key=functools.partial(_time_us, islands, size, reachable)) if len(plans) > 1 else plans[0]


def _time_us(islands: tuple[int, ...], size: int, reachable: frozenset[Buffer], plan: Plan) -> float:
    if (plan.digest, islands) not in _models:
        _models[plan.digest, islands] = _model(plan, islands)
    fixed_us, us_per_byte, reached = _models[plan.digest, islands]
    copies = 2 * bool(reached - reachable)
    return fixed_us + size * us_per_byte + copies * (_LAUNCH_US + size / _MEMORY_GBPS / 1000)


def _model(plan: Plan, islands: tuple[int, ...]) -> _Model:
    """Phases and exchanges take turns, so the times of the links and of the network add up."""
    program = on_own_gpus(plan, islands)
    cost = cost_of(program, message_chunks(plan) * _SAMPLE_CHUNK_BYTES)
    messages = sum(len(exchange.messages) for exchange in program.exchanges) / plan.ranks
    fixed_us = cost.exchanges * _EXCHANGE_US + messages * _MESSAGE_US + cost.rounds * _ROUND_US
    nanoseconds = (
        max(cost.link_bytes, cost.link_bytes_received) / LINK_GBPS
        + max(cost.network_bytes, cost.network_bytes_received) / NETWORK_GBPS
        + cost.workspace_bytes / _MEMORY_GBPS
    )
    return _Model(fixed_us + cost.kernels * _LAUNCH_US, nanoseconds / 1000 / cost.size_bytes, program.reached_by_peers)
