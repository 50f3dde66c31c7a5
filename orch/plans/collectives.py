"""What each collective computes, and how its buffers are shaped."""

from typing import NamedTuple

from orch.errors import PlanError, UsageError
from orch.plans.ir import USER_BUFFERS, Buffer, Operand, Plan


class Collective(NamedTuple):
    """A buffer is one part long, or holds one part for each rank."""

    name: str
    input_per_rank: bool
    output_per_rank: bool
    reduces: bool

    def parts(self, buffer: Buffer, ranks: int) -> int:
        per_rank = self.input_per_rank if buffer is Buffer.INPUT else self.output_per_rank
        return ranks if per_rank else 1

    def parts_in_message(self, ranks: int) -> int:
        return ranks if self.input_per_rank or self.output_per_rank else 1

    def contributors(self, ranks: int, rank: int, part: int, shift: int) -> tuple[range, int]:
        """The ranks whose inputs make up a part of `rank`'s output, and which part of those inputs."""
        input_part = rank if self.input_per_rank else 0
        if self.reduces:
            return range(ranks), input_part
        sender = part if self.output_per_rank else (rank - shift) % ranks
        return range(sender, sender + 1), input_part

    def shifts(self, ranks: int) -> range:
        """A sendrecv plan does not record how far it sends, so any one distance to another rank is right."""
        return range(1, max(2, ranks) if self.name == "sendrecv" else 2)

    def bus_factor(self, ranks: int) -> float:
        if self.name == "sendrecv":
            return 1.0
        return (2 if self.name == "allreduce" else 1) * (ranks - 1) / ranks


COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("allreduce", input_per_rank=False, output_per_rank=False, reduces=True),
        Collective("allgather", input_per_rank=False, output_per_rank=True, reduces=False),
        Collective("reducescatter", input_per_rank=True, output_per_rank=False, reduces=True),
        Collective("alltoall", input_per_rank=True, output_per_rank=True, reduces=False),
        Collective("sendrecv", input_per_rank=False, output_per_rank=False, reduces=False),
    )
}


def collective_name(spelling: str) -> str:
    return spelling.lower().replace("_", "").replace("-", "")


def require_collective(spelling: str) -> str:
    if collective_name(spelling) not in COLLECTIVES:
        raise UsageError(f"{spelling!r} is not a collective. Use one of {', '.join(COLLECTIVES)}.")
    return collective_name(spelling)


def collective_of(plan: Plan) -> Collective:
    """Refuses a plan whose result is not defined, since nothing could check it."""
    if plan.collective not in COLLECTIVES:
        raise PlanError(
            f"{plan.origin}: the collective {plan.collective!r} has no defined result to check a run against. "
            f"Set 'collective' to one of {', '.join(COLLECTIVES)}."
        )
    if len(plan.reductions) > 1:
        raise PlanError(
            f"{plan.origin}: its ops mix the reductions {' and '.join(sorted(plan.reductions))}, so it has no "
            "defined result. Give every op the same 'reduce_op'."
        )
    return COLLECTIVES[plan.collective]


def shared_buffer(plan: Plan) -> Buffer | None:
    """In place, the buffer that holds the other."""
    if not plan.inplace or plan.collective not in COLLECTIVES or plan.collective == "sendrecv":
        return None
    return Buffer.OUTPUT if plan.collective == "allgather" else Buffer.INPUT


def held_buffers(plan: Plan) -> tuple[Buffer, ...]:
    """The user buffers that have memory of their own."""
    return (shared,) if (shared := shared_buffer(plan)) else USER_BUFFERS


def part_offset(plan: Plan, rank: int, buffer: Buffer) -> tuple[Buffer, int]:
    """The buffer whose memory holds a user buffer, and the part of it where that starts."""
    shared = shared_buffer(plan) or buffer
    spec = plan.specs[rank]
    return shared, 0 if spec.chunks(buffer) == spec.chunks(shared) else rank


def storage(plan: Plan, operand: Operand) -> Operand:
    """The operand under the one name that its memory has, with in-place aliasing resolved."""
    rank, buffer, chunk = operand
    if buffer not in USER_BUFFERS:
        return operand
    held, part = part_offset(plan, rank, buffer)
    return Operand(rank, held, part * plan.specs[rank].chunks(buffer) + chunk)
