"""Runs plans on a caller's buffers. It is the executor that agents use, with its set-up remembered."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from cupy.cuda import runtime
from msgspec.structs import replace

from orch.errors import UnsoundSizeError, UsageError
from orch.library.tensors import Tensor, vetted
from orch.plans.checker.coverage import Coverage
from orch.plans.collectives import collective_of, held_buffers, part_offset
from orch.plans.ir import USER_BUFFERS, Buffer, Plan
from orch.plans.layout import Layout
from orch.plans.lowering.lower import lower
from orch.plans.lowering.program import Topology
from orch.runtime.cuda.compiled import CompiledProgram
from orch.runtime.cuda.executor import CudaExecutor, in_turn
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.launching import explained_cuda_errors, relaxed_capture
from orch.runtime.cuda.memory import IslandMemory, require_free
from orch.runtime.cuda.nccl import Enqueue
from orch.runtime.transport import agreed, all_gather
from orch.settings import Geometry

_LEAST_CAPACITY = 1 << 16
_CALLS_REMEMBERED = 4096


class Launch(NamedTuple):
    """All that the ranks must agree on."""

    plan: Plan
    geometry: Geometry
    reduction: str
    dtype: str
    size: int

    def __str__(self) -> str:
        reduction = f" ({self.reduction})" if collective_of(self.plan).reduces else ""
        plan = f"{self.plan.name} ({self.plan.digest[:8]})"
        return f"{plan} on {self.size} bytes of {self.dtype}{reduction} with {self.geometry}"


@dataclass
class _Room:
    """An executor with its capacity. An outgrown one is kept, since a caller's graph may still use it."""

    capacity: Layout
    executor: CudaExecutor
    shared: IslandMemory[tuple[int, Buffer]] | None
    private: dict[tuple[int, Buffer], int] = field(default_factory=dict)


class PreparedCalls:
    def __init__(self, group: CudaGroup, deadline_s: float) -> None:
        self._group, self._deadline_s = group, deadline_s
        self._coverage: dict[str, Coverage] = {}
        self._programs: dict[object, tuple[CompiledProgram, list[_Room]]] = {}
        self._calls: dict[object, tuple[Enqueue, CudaExecutor]] = {}

    def repeat(self, call: object, stream: int) -> bool:
        """Enqueues a call that was prepared under this key, if there is one."""
        if known := self._calls.get(call):
            enqueue, executor = known
            executor.raise_if_gave_up()
            enqueue(stream)
        return bool(known)

    def prepare(
        self, call: object, launch: Launch, sends: Sequence[Tensor | None], recvs: Sequence[Tensor | None]
    ) -> None:
        """Collective when the plan, type or geometry is new, or the size outgrows all earlier ones.

        A rank that has no part in one side of a rooted collective may give None for it.
        """
        plan, layout = launch.plan, Layout.of(launch.plan, launch.size)
        with explained_cuda_errors(), relaxed_capture():
            compiled, room = self._room(launch)
            pointers = dict(room.shared.addresses) if room.shared else {}
            before: list[Enqueue] = []
            after: list[Enqueue] = []
            for rank, send, recv in zip(compiled.ranks, sends, recvs, strict=True):
                for buffer in held_buffers(plan):
                    if (rank, buffer) not in pointers:
                        pointers[rank, buffer] = _usable_directly(
                            plan, layout, rank, buffer, send, recv
                        ) or self._private(room, rank, buffer)
                source, result = (
                    pointers[rank, held] + parts * layout.part_bytes
                    for held, parts in (part_offset(plan, rank, buffer) for buffer in USER_BUFFERS)
                )
                before += _copy(source, send.address, send.nbytes) if send else []
                after += _copy(recv.address, result, recv.nbytes) if recv else []
            enqueue = in_turn([*before, room.executor.bind(layout, pointers), *after])
        if len(self._calls) == _CALLS_REMEMBERED:
            del self._calls[next(iter(self._calls))]
        self._calls[call] = enqueue, room.executor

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

    def _require_same_call(self, launch: Launch) -> None:
        calls = all_gather(self._group.transport, str(launch))
        if odd := [rank for rank, call in enumerate(calls) if call != calls[0]]:
            raise UsageError(
                f"Every rank must make the same call. Rank 0 runs {calls[0]}, and rank {odd[0]} {calls[odd[0]]}."
            )

    def _room(self, launch: Launch) -> tuple[CompiledProgram, _Room]:
        plan, geometry, reduction, dtype, size = launch
        layout, transport = Layout.of(plan, size), self._group.transport
        coverage = self._vetted(launch)
        checked = coverage.admit(size, geometry.split)
        own_counters = coverage.may_leave_spare_signals(size) and size
        key = plan.digest, dtype, reduction, geometry, checked.safeguards, own_counters
        compiled, rooms = self._programs.get(key, (None, []))
        if compiled and rooms[-1].capacity.part_bytes >= layout.part_bytes:
            return compiled, rooms[-1]
        self._require_same_call(launch)
        if not compiled:
            hosts = range(plan.ranks) if transport.size > 1 else [0] * plan.ranks
            program = lower(plan, Topology(tuple(hosts), self._group.islands), checked, sizes_vary=True, op=reduction)
            compiled = CompiledProgram(program, dtype, geometry, self._group)
        parts = collective_of(plan).parts_in_message(plan.ranks)
        capacity = Layout.of(plan, parts * max(_LEAST_CAPACITY, 1 << (layout.part_bytes - 1).bit_length()))
        # Peers cannot reach the caller's tensors, so a plan that needs to runs on buffers that they have mapped.
        mapped = transport.size > 1 and compiled.program.reaches_peer_user_buffers
        lengths = {
            (compiled.ranks[0], buffer): capacity.buffer_bytes(buffer) for buffer in held_buffers(plan) if mapped
        }
        needed = sum(lengths.values()) + compiled.workspace_bytes(capacity)
        agreed(transport, partial(require_free, needed))
        shared = self._group.allocate(lengths) if mapped else None
        rooms.append(_Room(capacity, CudaExecutor(compiled, capacity, self._deadline_s), shared))
        self._programs[key] = compiled, rooms
        return compiled, rooms[-1]

    def _private(self, room: _Room, rank: int, buffer: Buffer) -> int:
        if (rank, buffer) not in room.private:
            require_free(room.capacity.buffer_bytes(buffer))
            room.private[rank, buffer] = runtime.malloc(room.capacity.buffer_bytes(buffer))
        return room.private[rank, buffer]

    def close(self) -> None:
        """Collective. Waits for the device, and reports any wait that gave up."""
        rooms = [room for _, rooms in self._programs.values() for room in rooms]
        self._programs, self._calls = {}, {}
        self._group.device.synchronize()
        for room in rooms:
            room.executor.raise_if_gave_up()
        for room in rooms:
            room.executor.free()
            if room.shared:
                room.shared.free()
            for address in room.private.values():
                runtime.free(address)


def _usable_directly(
    plan: Plan, layout: Layout, rank: int, buffer: Buffer, send: Tensor | None, recv: Tensor | None
) -> int | None:
    """The caller's memory that can serve as one of the plan's buffers. Only `recv` may change."""
    if not send or not recv:
        if len(held_buffers(plan)) == 1:
            return recv.address if recv and recv.nbytes == layout.buffer_bytes(buffer) else None
        tensor = recv if buffer is Buffer.OUTPUT else None if plan.stores_to_input else send
        return tensor.address if tensor else None
    apart = send.address + send.nbytes <= recv.address or recv.address + recv.nbytes <= send.address
    if len(held_buffers(plan)) == 2:
        if buffer is Buffer.OUTPUT:
            return recv.address
        return send.address if apart and not plan.stores_to_input else None
    outer, inner, inner_buffer = (send, recv, Buffer.OUTPUT) if buffer is Buffer.INPUT else (recv, send, Buffer.INPUT)
    if inner.address == outer.address + part_offset(plan, rank, inner_buffer)[1] * layout.part_bytes:
        return outer.address
    return recv.address if apart and recv.nbytes >= send.nbytes else None


def _copy(destination: int, source: int, length: int) -> list[Enqueue]:
    copy = partial(runtime.memcpyAsync, destination, source, length, runtime.memcpyDeviceToDevice)
    return [] if destination == source else [copy]
