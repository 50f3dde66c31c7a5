"""Which of a caller's memory can serve as a plan's buffers as it is."""

from orch.library.tensors import Tensor
from orch.plans.collectives import collective_of, held_buffers
from orch.plans.ir import Buffer, Plan
from orch.plans.layout import Layout


def usable_directly(
    plan: Plan, layout: Layout, rank: int, buffer: Buffer, send: Tensor | None, recv: Tensor | None, may_alias: bool
) -> Tensor | None:
    """Only `recv` may change. With `may_alias`, a plan that is out of place is sound on buffers in place too."""
    in_place = len(held_buffers(plan)) == 1
    if not send or not recv:
        if in_place:
            return recv if recv and recv.nbytes == layout.buffer_bytes(buffer) else None
        return recv if buffer is Buffer.OUTPUT else None if plan.stores_to_input else send
    if not in_place:
        if buffer is Buffer.OUTPUT:
            return recv
        is_safe = send.is_apart_from(recv) or (may_alias and send.is_in_place_with(recv, rank))
        return send if is_safe and not plan.stores_to_input else None
    if send.is_in_place_with(recv, rank):
        return send if buffer is Buffer.INPUT else recv
    return recv if send.is_apart_from(recv) and recv.nbytes >= send.nbytes else None


def given_by_every_rank(plan: Plan, buffer: Buffer) -> bool:
    collective = collective_of(plan)
    if len(held_buffers(plan)) == 1:
        return not collective.is_rooted or plan.collective == "broadcast"
    return buffer in collective.sides_of_every_rank
