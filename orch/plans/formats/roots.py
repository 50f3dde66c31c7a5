"""The root of a rooted collective. MSCCL++'s files do not record it, so it may have to be read from the ops."""

from orch.plans.collectives import COLLECTIVES, recorded_root
from orch.plans.formats.document import JsonObject
from orch.plans.ir import Buffer, Plan


def read_root(document: JsonObject, plan: Plan) -> int:
    if recorded_root(plan) is None:
        return 0
    return document.number("root", most=plan.ranks - 1) if "root" in document else _evident_root(plan)


def _evident_root(plan: Plan) -> int:
    collective = COLLECTIVES[plan.collective]
    sending: set[int] = set()
    receiving: set[int] = set()
    users: set[int] = set()  # of the buffer that only the root needs
    for move in (move for op in plan.transfers for move in op.moves):
        sources, destinations = ({each.rank for each in side} for side in (move.sources, move.destinations))
        sending.update(rank for rank in sources if destinations != {rank})
        receiving.update(rank for rank in destinations if sources != {rank})
        side, buffer = (move.sources, Buffer.INPUT) if collective.from_root else (move.destinations, Buffer.OUTPUT)
        users.update(each.rank for each in side if each.buffer is buffer)
    ends = sending - receiving if collective.from_root else receiving - sending
    return min(ends if len(ends) == 1 else users if len(users) == 1 else ends, default=0)
