"""Collectives on a caller's own tensors, with one rank in each of the caller's processes."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from orch.dtypes import DATA_TYPES
from orch.errors import ResourceError, UsageError
from orch.library import dispatching
from orch.library.tensors import Tensor, on_device, output_elements, stream_handle
from orch.plans.collectives import COLLECTIVES, Collective, collective_of
from orch.plans.formats.loader import PlanLike, as_plan
from orch.plans.ir import Plan
from orch.runtime.installation import installed_versions, require_cupy, version_conflicts
from orch.runtime.transport import all_gather
from orch.settings import Geometry, make_geometry

_UNIQUE_ID_BYTES = 128


def unique_id() -> bytes:
    """Made once, by a process that stays alive until the group has formed, and handed to every rank."""
    require_cupy()
    from orch.runtime.cuda.nccl import new_unique_id

    return new_unique_id()


class Communicator:
    """One rank of a group, on the current GPU or on `device`.

    Every rank makes the same calls in the same order, and one rank's calls must be in order on the GPU.
    A call only enqueues work. The first with a new plan, type or larger size also compiles and maps memory.
    `timeout` bounds, in seconds, set-up and each wait in a kernel. Ranks with the same `node`, by default
    those on one host, use each other's memory if their GPUs can.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        unique_id: bytes,
        *,
        device: int | None = None,
        timeout: float = 300,
        node: str | None = None,
    ) -> None:
        if not 0 <= rank < world_size:
            raise UsageError(f"`rank` is {rank}, and `world_size` is {world_size}. Ranks run from 0 to world_size - 1.")
        if not isinstance(unique_id, bytes) or len(unique_id) != _UNIQUE_ID_BYTES:
            raise UsageError(f"`unique_id` must be the {_UNIQUE_ID_BYTES} bytes from orch.unique_id(), unchanged.")
        require_cupy()
        from orch.library.cuda.membership import Membership

        self.rank, self.world_size = rank, world_size
        self._member = Membership(rank, world_size, unique_id, device, timeout, node or _this_node())
        self._calls = self._member.calls
        versions = all_gather(self._member.transport, installed_versions())
        if conflicts := version_conflicts({f"rank {peer}": theirs for peer, theirs in enumerate(versions)}):
            self._member.leave()
            raise ResourceError(f"{'; '.join(conflicts)}. Install the same versions everywhere.")
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:  # the peers may never come to a collective shutdown
            self._closed = True
            self._member.leave()

    def close(self) -> None:
        """Waits for the GPU and frees everything, so graphs that hold calls must be done. Collective."""
        if not self._closed:
            self._closed = True
            try:
                with self._member.group.device:
                    self._calls.close()
            finally:
                self._member.leave()

    def execute(
        self,
        plan: PlanLike,
        send: Any,
        recv: Any = None,
        stream: Any = None,
        *,
        threads: int | None = None,
        split: int = 1,
        packet: str = "ll16",
    ) -> Any:
        """Runs a plan and returns `recv`, which by default is `send`. Pass a loaded plan: a path is read each time."""
        plan = as_plan(plan)
        return self._call(plan.digest, plan, make_geometry(threads, split, packet), send, recv, stream)

    def allreduce(self, tensor: Any, recv: Any = None, stream: Any = None) -> Any:
        """Sums over the ranks, in place unless `recv` is given."""
        return self._dispatch("allreduce", tensor, recv, stream)

    def allgather(self, send: Any, recv: Any, stream: Any = None) -> Any:
        return self._dispatch("allgather", send, recv, stream)

    def reducescatter(self, send: Any, recv: Any, stream: Any = None) -> Any:
        return self._dispatch("reducescatter", send, recv, stream)

    def alltoall(self, send: Any, recv: Any = None, stream: Any = None) -> Any:
        return self._dispatch("alltoall", send, recv, stream)

    def sendrecv(self, send: Any, recv: Any = None, stream: Any = None) -> Any:
        """Sends to the next rank, and receives from the previous one."""
        return self._dispatch("sendrecv", send, recv, stream)

    def _dispatch(self, collective: str, send: Any, recv: Any, stream: Any) -> Any:
        return self._call(collective, COLLECTIVES[collective], dispatching.current(), send, recv, stream)

    def _call(
        self, name: str, what: Plan | Collective, how: Geometry | dispatching.Policy, send: Any, recv: Any, stream: Any
    ) -> Any:
        if self._closed:
            raise UsageError("The Communicator is closed. Create a new one.")
        source = on_device(send, "send")
        recv, target = (send, source) if recv is None else (recv, on_device(recv, "recv"))
        call, handle = (name, how, source, target), stream_handle(stream, send, source.device)
        with self._member.group.device:
            if not self._calls.repeat(call, handle):
                self._check_buffers(collective_of(what) if isinstance(what, Plan) else what, source, target)
                if source.nbytes:
                    self._calls.prepare(call, *self._choose(what, how, source, target), [source], [target])
                    self._calls.repeat(call, handle)
        return recv

    def _choose(
        self, what: Plan | Collective, how: Geometry | dispatching.Policy, send: Tensor, recv: Tensor
    ) -> tuple[Plan, Geometry]:
        if isinstance(how, dispatching.Policy):
            assert isinstance(what, Collective)
            size = max(send.nbytes, recv.nbytes)
            plan, geometry = how.choose(what.name, self._member.group.islands, size, send.dtype)
            return plan, self._calls.fitting(plan, size, send.dtype, geometry)
        assert isinstance(what, Plan)
        if what.ranks != self.world_size:
            raise UsageError(
                f"{what.origin} has {what.ranks} ranks, and the group has {self.world_size}. Use a plan that fits."
            )
        return what, how

    def _check_buffers(self, collective: Collective, send: Tensor, recv: Tensor) -> None:
        device = self._member.group.device.id
        for role, tensor in (("send", send), ("recv", recv)):
            if tensor.nbytes and tensor.device != device:
                raise UsageError(f"`{role}` is on GPU {tensor.device}, and this rank uses GPU {device}. Move it there.")
        if send.dtype != recv.dtype:
            raise UsageError(f"`send` is {send.dtype}, and `recv` is {recv.dtype}. Give both the same type.")
        sent, received = (tensor.nbytes // DATA_TYPES[send.dtype].size for tensor in (send, recv))
        if received != (wanted := output_elements(collective, self.world_size, sent)):
            raise UsageError(
                f"{collective.name} of {sent} elements on {self.world_size} ranks gives {wanted}, and `recv` has "
                f"{received}. Give a `recv` of {wanted} elements."
            )


def _this_node() -> str:
    """Containers on one machine differ in host name, and cannot always share memory."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()
