"""Runs plans on a caller's buffers. It is the executor that agents use, with its set-up remembered."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from cupy.cuda import runtime
from msgspec.structs import replace

from orch.dtypes import DATA_TYPES
from orch.errors import UnsoundSizeError, UsageError
from orch.library.cuda.placing import given_by_every_rank, usable_directly
from orch.library.cuda.reachable import ReachableMemory
from orch.library.tensors import Tensor, vetted
from orch.plans.checker.coverage import Coverage, serving_aliased_calls
from orch.plans.collectives import collective_of, held_buffers, part_offset
from orch.plans.ir import USER_BUFFERS, Buffer, Plan
from orch.plans.layout import Layout
from orch.plans.lowering.lower import lower
from orch.plans.lowering.program import Topology
from orch.plans.nccl import NOT_IN_PLACE
from orch.runtime.cuda.compiled import CompiledProgram
from orch.runtime.cuda.executor import CudaExecutor
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.launching import device_copy, explained_cuda_errors, in_turn, relaxed_capture
from orch.runtime.cuda.memory import IslandMemory, require_free
from orch.runtime.cuda.nccl import Enqueue, OwnCall
from orch.runtime.transport import agreed, all_gather
from orch.settings import Geometry

Pointers = dict[tuple[int, Buffer], int]
_LEAST_CAPACITY = 1 << 16
_CALLS_REMEMBERED = 4096


class Launch(NamedTuple):
    """All that the ranks must agree on."""

    plan: Plan
    geometry: Geometry
    reduction: str
    dtype: str
    size: int
    any_form: bool = False  # whether some ranks may call a plan that is out of place with buffers in place

    def __str__(self) -> str:
        reduction = f" ({self.reduction})" if collective_of(self.plan).reduces else ""
        plan = f"{self.plan.name} ({self.plan.digest[:8]})"
        return f"{plan} on {self.size} bytes of {self.dtype}{reduction} with {self.geometry}"


@dataclass
class _Room:
    """An executor with its capacity. An outgrown one is kept, since a caller's graph may still use it."""

    capacity: Layout
    executor: CudaExecutor
    shared: IslandMemory[tuple[int, Buffer]] | None  # stands in for the caller's memory where peers cannot reach that
    private: Pointers = field(default_factory=dict)


class PreparedCalls:
    def __init__(self, group: CudaGroup, deadline_s: float) -> None:
        self._group, self._deadline_s = group, deadline_s
        self.reachable = ReachableMemory(group)
        self._coverage: dict[str, Coverage] = {}
        self._for_aliased_calls: dict[str, Coverage | None] = {}
        self._programs: dict[object, CompiledProgram] = {}
        self._rooms: dict[tuple[CompiledProgram, tuple[Buffer, ...]], list[_Room]] = {}
        self._counterparts: dict[object, Pointers] = {}
        self._calls: dict[object, Enqueue] = {}
        self._spare_inputs: dict[int, int] = {}  # by their bytes
        self._executors: list[CudaExecutor] = []

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        self._calls.clear()  # the new memory may have the address of an ordinary tensor that is gone
        return self.reachable.empty(shape, dtype)

    def repeat(self, call: object, stream: int) -> bool:
        """Enqueues a call that was prepared under this key, if there is one."""
        self.raise_if_gave_up()
        if enqueue := self._calls.get(call):
            enqueue(stream)
        return bool(enqueue)

    def raise_if_gave_up(self) -> None:
        """Does not synchronise."""
        for executor in self._executors:
            executor.raise_if_gave_up()

    def prepare(
        self, call: object, launch: Launch, sends: Sequence[Tensor | None], recvs: Sequence[Tensor | None]
    ) -> None:
        """Collective when the plan, type, geometry or reachable memory is new, or the size outgrows all earlier ones.

        A rank that has no part in one side of a rooted collective may give None for it.
        """
        plan, layout = launch.plan, Layout.of(launch.plan, launch.size)
        with explained_cuda_errors(), relaxed_capture():
            compiled, may_alias = self._compiled(launch)
            usable = partial(usable_directly, plan, layout, may_alias=may_alias)
            reached = compiled.program.reached_by_peers if self._group.transport.size > 1 else frozenset()
            in_reach = {
                buffer: tensor.address
                for buffer in sorted(reached)
                if (tensor := usable(compiled.ranks[0], buffer, sends[0], recvs[0]))
                and given_by_every_rank(plan, buffer)
                and self.reachable.holds(tensor)
            }
            room = self._room(launch, compiled, tuple(sorted(reached - in_reach.keys())))
            pointers = (room.shared.addresses if room.shared else {}) | self._in_peers_memory(launch, in_reach)
            before: list[Enqueue] = []
            after: list[Enqueue] = []
            writes_recv = Buffer.OUTPUT not in reached or Buffer.OUTPUT in in_reach
            for rank, send, recv in zip(compiled.ranks, sends, recvs, strict=True):
                for buffer in (buffer for buffer in held_buffers(plan) if (rank, buffer) not in pointers):
                    if tensor := usable(rank, buffer, send, recv if writes_recv else None):
                        pointers[rank, buffer] = tensor.address
                    else:
                        is_needed = (send and recv) or _is_used(compiled, rank, buffer)
                        pointers[rank, buffer] = self._private(room, rank, buffer) if is_needed else 0
                source, result = (
                    pointers[rank, held] + parts * layout.part_bytes
                    for held, parts in (part_offset(plan, rank, buffer) for buffer in USER_BUFFERS)
                )
                before += _copy(source, send.address, send.nbytes) if send else []
                after += _copy(recv.address, result, recv.nbytes) if recv else []
            enqueue = in_turn([*before, room.executor.bind(layout, pointers), *after])
        self._remember(call, enqueue)

    def prepare_nccl(self, call: object, launch: Launch, send: Tensor | None, recv: Tensor | None) -> None:
        """For a size at which NCCL's own collective won the tuning."""
        plan, before = launch.plan, []
        source, result = (tensor.address if tensor else 0 for tensor in (send, recv))
        if send and recv and plan.collective in NOT_IN_PLACE and not send.is_apart_from(recv):
            if (capacity := 1 << (send.nbytes - 1).bit_length()) not in self._spare_inputs:
                require_free(capacity)
                with relaxed_capture():
                    self._spare_inputs[capacity] = runtime.malloc(capacity)
            before = _copy(source := self._spare_inputs[capacity], send.address, send.nbytes)
        dtype, part_bytes = DATA_TYPES[launch.dtype], Layout.of(plan, launch.size).part_bytes
        own = OwnCall(plan.collective, plan.root, launch.reduction, dtype, part_bytes, source, result)
        self._remember(call, in_turn([*before, self._group.nccl().collective(own)]))

    def _remember(self, call: object, enqueue: Enqueue) -> None:
        if len(self._calls) == _CALLS_REMEMBERED:
            del self._calls[next(iter(self._calls))]
        self._calls[call] = enqueue

    def fitting(self, launch: Launch) -> Launch:
        """For a geometry that was tuned at another size: without its split, if that is not sound at this one."""
        try:
            self._vetted(launch).admit(launch.size, launch.geometry.split)
        except UnsoundSizeError:
            return launch._replace(geometry=replace(launch.geometry, split=1))
        return launch

    def _vetted(self, launch: Launch) -> Coverage:
        if launch.plan.digest not in self._coverage:
            self._require_same_call(launch)  # or one rank could refuse, and its peers wait
            self._coverage[launch.plan.digest] = vetted(launch.plan)
        return self._coverage[launch.plan.digest]

    def _require_same_call(self, launch: Launch, copied: Sequence[Buffer] = ()) -> None:
        copying = f", copying its {' and '.join(copied)}" if copied else ""
        self.require_same(f"{launch}{copying}")

    def require_same(self, description: str) -> None:
        calls = all_gather(self._group.transport, description)
        if odd := [rank for rank, call in enumerate(calls) if call != calls[0]]:
            raise UsageError(
                "Every rank must make the same call, with memory from `empty` for the same arguments. "
                f"Rank 0 runs {calls[0]}, and rank {odd[0]} {calls[odd[0]]}."
            )

    def _compiled(self, launch: Launch) -> tuple[CompiledProgram, bool]:
        """With whether it may run on buffers in place."""
        plan, geometry, reduction, dtype, size, any_form = launch
        coverage, for_aliased = self._vetted(launch), None
        if any_form and len(held_buffers(plan)) == 2:
            if plan.digest not in self._for_aliased_calls:
                self._for_aliased_calls[plan.digest] = serving_aliased_calls(coverage)
            for_aliased = self._for_aliased_calls[plan.digest]
        checked = (for_aliased or coverage).admit(size, geometry.split)
        own_counters = coverage.may_leave_spare_signals(size) and size
        key = plan.digest, dtype, reduction, geometry, checked.safeguards, own_counters
        if key not in self._programs:
            self._require_same_call(launch)
            hosts = range(plan.ranks) if self._group.transport.size > 1 else [0] * plan.ranks
            program = lower(plan, Topology(tuple(hosts), self._group.islands), checked, sizes_vary=True, op=reduction)
            self._programs[key] = CompiledProgram(program, dtype, geometry, self._group)
        return self._programs[key], bool(for_aliased)

    def _room(self, launch: Launch, compiled: CompiledProgram, copied: tuple[Buffer, ...]) -> _Room:
        """Ranks that disagree on what is copied get different counters, so they time out instead of going wrong."""
        plan, rooms = launch.plan, self._rooms.setdefault((compiled, copied), [])
        part_bytes = Layout.of(plan, launch.size).part_bytes
        if not rooms or rooms[-1].capacity.part_bytes < part_bytes:
            self._require_same_call(launch, copied)
            parts = collective_of(plan).parts_in_message(plan.ranks)
            capacity = Layout.of(plan, parts * max(_LEAST_CAPACITY, 1 << (part_bytes - 1).bit_length()))
            lengths = {(compiled.ranks[0], buffer): capacity.buffer_bytes(buffer) for buffer in copied}
            needed = sum(lengths.values()) + compiled.workspace_bytes(capacity)
            agreed(self._group.transport, partial(require_free, needed))
            shared = self._group.allocate(lengths) if copied else None
            rooms.append(_Room(capacity, CudaExecutor(compiled, capacity, self._deadline_s), shared))
            self._executors.append(rooms[-1].executor)
        return rooms[-1]

    def _in_peers_memory(self, launch: Launch, own: dict[Buffer, int]) -> Pointers:
        """Ranks tell each other their places once, so a view must always meet the same views of its peers."""
        key = launch.plan.digest, launch.size, *own.items()
        if own and key not in self._counterparts:
            self._require_same_call(launch)
            self._counterparts[key] = {
                (rank, buffer): address
                for rank, addresses in self.reachable.counterparts(list(own.values())).items()
                for buffer, address in zip(own, addresses, strict=True)
            }
        return self._counterparts.get(key, {})

    def _private(self, room: _Room, rank: int, buffer: Buffer) -> int:
        if (rank, buffer) not in room.private:
            require_free(room.capacity.buffer_bytes(buffer))
            room.private[rank, buffer] = runtime.malloc(room.capacity.buffer_bytes(buffer))
        return room.private[rank, buffer]

    def close(self) -> None:
        """Collective. Waits for the device, and reports any wait that gave up."""
        rooms = [room for rooms in self._rooms.values() for room in rooms]
        self._rooms, self._calls = {}, {}
        self._group.device.synchronize()
        self._group.stream.synchronize()  # raises if NCCL has failed
        self.raise_if_gave_up()
        self._executors = []
        for room in rooms:
            room.executor.free()
            if room.shared:
                room.shared.free()
            for address in room.private.values():
                runtime.free(address)
        while self._spare_inputs:
            runtime.free(self._spare_inputs.popitem()[1])
        self.reachable.close()


def _is_used(compiled: CompiledProgram, rank: int, buffer: Buffer) -> bool:
    """Away from the root, a rooted collective has a buffer that most plans never touch."""
    program = compiled.program
    return bool(program.extents[rank, buffer]) or program.plan.inplace or program.safeguards.moves_padding


def _copy(destination: int, source: int, length: int) -> list[Enqueue]:
    return [] if destination == source else [device_copy(destination, source, length)]
