"""Collectives on a caller's own tensors, with one rank in each of the caller's processes."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orch.errors import ResourceError, UsageError
from orch.library import dispatching
from orch.library.buffers import OwnBuffers, own_buffers
from orch.library.tensors import array_form, is_torch, on_device, stream_handle
from orch.loading.naming import PlanLike, as_plan
from orch.plans.collectives import COLLECTIVES, Collective, chosen_reduction, collective_of
from orch.plans.ir import USER_BUFFERS, Plan
from orch.runtime.installation import installed_versions, require_cupy, version_conflicts
from orch.runtime.transport import all_gather
from orch.settings import Geometry, make_geometry
from orch.tuning.choosing import Policy
from orch.tuning.untuned import Situation

if TYPE_CHECKING:
    from orch.library.cuda.calls import Launch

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
        self._member = Membership(rank, world_size, unique_id, device, timeout, node or this_node())
        self._calls = self._member.calls
        versions = all_gather(self._member.transport, installed_versions())
        if conflicts := version_conflicts({f"rank {peer}": theirs for peer, theirs in enumerate(versions)}):
            self._member.leave()
            raise ResourceError(f"{'; '.join(conflicts)}. Install the same versions everywhere.")
        self._closed = self._uses_torch = False

    @staticmethod
    def from_process_group(group: Any = None, **options: Any) -> "Communicator":
        """Over the ranks of a `torch.distributed` group of any back end, on PyTorch's current GPU. Collective.

        `torch.compile` can trace its `allreduce`. `options` are `device`, `timeout` and `node`.
        """
        from orch.library.pytorch.traceable import TraceableCommunicator

        return TraceableCommunicator(group, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abandon()

    def abandon(self) -> None:
        """Leaves the group without waiting for peers that may never come. Its memory stays until the process ends."""
        if not self._closed:
            self._closed = True
            self._member.leave()

    def raise_if_failed(self) -> None:
        """Raises if a call so far has timed out or lost a peer. It does not wait for the GPU."""
        self._calls.raise_if_gave_up()
        if not self._closed and self._member.transport.nccl.failure:
            self._member.transport.nccl.raise_if_failed()

    def close(self) -> None:
        """Waits for the GPU and frees everything, so graphs that hold calls must be done. Collective."""
        if not self._closed:
            self._closed = True
            try:
                with self._member.group.device:
                    self._calls.close()
            finally:
                self._member.leave()

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An array that peers can reach, so that calls on it and on its views copy nothing. Collective.

        It is a PyTorch tensor if `dtype` is PyTorch's, and otherwise a CuPy array. Its memory is kept until `close`.
        """
        self._require_open()
        lengths, dtype = array_form(shape, dtype)
        with self._member.group.device:
            return self._calls.empty(lengths, dtype)

    def execute(
        self,
        plan: PlanLike,
        send: Any,
        recv: Any = None,
        stream: Any = None,
        *,
        op: str | None = None,
        threads: int | None = None,
        split: int = 1,
        packet: str = "ll16",
    ) -> Any:
        """Runs a plan and returns `recv`, which by default is `send`. Pass a loaded plan: a path is read each time."""
        plan = as_plan(plan, self.world_size)
        return self._call(plan.digest, plan, make_geometry(threads, split, packet), send, recv, stream, plan.root, op)

    def allreduce(self, tensor: Any, recv: Any = None, stream: Any = None, *, op: str = "sum") -> Any:
        """In place unless `recv` is given. `op` is sum, avg, min or max."""
        return self._dispatch("allreduce", tensor, recv, stream, op=op)

    def allgather(self, send: Any, recv: Any, stream: Any = None) -> Any:
        return self._dispatch("allgather", send, recv, stream)

    def reducescatter(self, send: Any, recv: Any, stream: Any = None, *, op: str = "sum") -> Any:
        return self._dispatch("reducescatter", send, recv, stream, op=op)

    def alltoall(self, send: Any, recv: Any = None, stream: Any = None) -> Any:
        return self._dispatch("alltoall", send, recv, stream)

    def sendrecv(self, send: Any, recv: Any = None, stream: Any = None) -> Any:
        """Sends to the next rank, and receives from the previous one."""
        return self._dispatch("sendrecv", send, recv, stream)

    def broadcast(self, tensor: Any, recv: Any = None, stream: Any = None, *, root: int = 0) -> Any:
        """In place unless `recv` is given."""
        return self._dispatch("broadcast", tensor, recv, stream, root)

    def reduce(self, tensor: Any, recv: Any = None, stream: Any = None, *, root: int = 0, op: str = "sum") -> Any:
        """In place unless `recv` is given. Nothing changes on the other ranks."""
        return self._dispatch("reduce", tensor, recv, stream, root, op)

    def gather(self, send: Any, recv: Any = None, stream: Any = None, *, root: int = 0) -> Any:
        """Only the root needs a `recv`."""
        return self._dispatch("gather", send, recv, stream, root)

    def scatter(self, send: Any, recv: Any, stream: Any = None, *, root: int = 0) -> Any:
        """On the other ranks, `send` may be None."""
        return self._dispatch("scatter", send, recv, stream, root)

    def barrier(self, stream: Any = None) -> None:
        """Later work on the stream starts once every rank's stream has come to its own call. The host does not wait."""
        stream = stream_handle(stream, self._uses_torch, self._member.group.device.id)
        self._call("barrier", COLLECTIVES["allreduce"], dispatching.UNTUNED, self._member.token, None, stream, 0, "max")

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("The Communicator is closed. Create a new one.")

    def _dispatch(self, collective: str, send: Any, recv: Any, stream: Any, root: int = 0, op: str = "sum") -> Any:
        return self._call(collective, COLLECTIVES[collective], dispatching.current(), send, recv, stream, root, op)

    def _call(
        self,
        name: str,
        what: Plan | Collective,
        how: Geometry | Policy,
        send: Any,
        recv: Any,
        stream: Any,
        root: int,
        op: str | None,
    ) -> Any:
        self._require_open()
        if send is None and recv is not None:
            source, target = None, on_device(recv, "recv")
        else:
            source = on_device(send, "send")
            recv, target = (send, source) if recv is None else (recv, on_device(recv, "recv"))
        call, handle = (name, how, source, target, root, op), stream_handle(stream, is_torch(recv), target.device)
        with self._member.group.device:
            if not self._calls.repeat(call, handle):
                collective = collective_of(what) if isinstance(what, Plan) else what
                if isinstance(what, Plan) and what.ranks != self.world_size:
                    raise UsageError(
                        f"{what.origin} has {what.ranks} ranks, and the group has {self.world_size}. "
                        "Use a plan that fits."
                    )
                self._uses_torch |= is_torch(recv)
                own = own_buffers(collective, self.rank, self.world_size, root, source, target)
                own.require_on(self._member.group.device.id)
                if own.size:
                    launch = self._choose(what, how, own, root, op)
                    if launch.plan.nccl:
                        self._calls.prepare_nccl(call, launch, own.send, own.recv)
                    else:
                        self._calls.prepare(call, launch, [own.send], [own.recv])
                    self._calls.repeat(call, handle)
        return recv

    def _situation(self, collective: Collective, own: OwnBuffers, root: int) -> Situation:
        group, sides = self._member.group, zip(USER_BUFFERS, (own.send, own.recv), strict=True)
        held = (buffer for buffer, tensor in sides if self._calls.reachable.holds(tensor))
        reachable, inplace = collective.sides_of_every_rank.intersection(held), None
        if own.send and own.recv and len(reachable) == 2:
            inplace = not own.send.is_apart_from(own.recv)
        return Situation(collective.name, group.islands, own.size, root, reachable, inplace, group.most_on_one_gpu)

    def _choose(
        self, what: Plan | Collective, how: Geometry | Policy, own: OwnBuffers, root: int, op: str | None
    ) -> "Launch":
        from orch.library.cuda.calls import Launch

        if isinstance(how, Policy):
            call = self._situation(COLLECTIVES[what.name], own, root)
            _, plan, geometry = how.choose(call, own.dtype.name)
            reduction, any_form = chosen_reduction(plan, op), call.inplace is not False
            launch = Launch(plan, geometry, reduction, own.dtype.carrier.name, own.size, any_form)
            return launch if plan.nccl else self._calls.fitting(launch)
        assert isinstance(what, Plan)
        return Launch(what, how, chosen_reduction(what, op), own.dtype.carrier.name, own.size)


def this_node() -> str:
    """Containers on one machine differ in host name, and cannot always share memory."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()
