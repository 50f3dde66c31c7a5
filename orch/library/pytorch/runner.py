"""Runs a group's calls on its Communicator, which starts with the first call that needs it."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orch.environment import is_switched_on
from orch.errors import UsageError
from orch.library.buffers import own_buffers
from orch.library.communicator import Communicator, unique_id
from orch.library.pytorch.calls import Call
from orch.library.pytorch.preferences import agreed_preferences
from orch.library.pytorch.routing import Route, route_for, untuned_across_islands
from orch.library.pytorch.streams import Enqueued, InStreamOrder, StreamOrder
from orch.library.tensors import Tensor, element_type
from orch.plans.collectives import COLLECTIVES

_ROUTES_REMEMBERED = 4096
_IN_STREAM_ORDER = InStreamOrder()


class Runner:
    def __init__(self, host_group: Any, store: Any, timeout: timedelta) -> None:
        self.host_group, self._store, self._timeout = host_group, store, timeout
        self._rank, self._size = host_group.rank(), host_group.size()
        self._preferences, self._waits_block = (
            agreed_preferences(host_group),
            is_switched_on("TORCH_NCCL_BLOCKING_WAIT"),
        )
        self._routes: dict[object, Route] = {}
        self._compared: set[object] = set()
        self.comm: Communicator | None = None

    def _started(self, device: int) -> Communicator:
        """Collective the first time."""
        if not self.comm:
            if not self._rank:
                self._store.set("orch", unique_id())
            seconds = self._timeout.total_seconds()
            self.comm = Communicator(self._rank, self._size, self._store.get("orch"), device=device, timeout=seconds)
            self._order = StreamOrder(device)
        return self.comm

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        self._routes.clear()  # the new memory may have the address of an ordinary tensor that is gone
        return self._started(torch.cuda.current_device()).empty(shape, dtype)

    def raise_if_failed(self) -> None:
        if self.comm:
            self.comm.raise_if_failed()

    def route(self, call: Call) -> Route:
        name, first = call.collective, (call.sends or call.recvs)[0]
        if not first.is_cuda or first.layout is not torch.strided:
            return Route(name, False, "its tensors are sparse" if first.is_cuda else "its tensors are not on a GPU")
        has_lists = call.may_be_uneven or len(call.sends) > 1 or len(call.recvs) > 1
        if has_lists and (reason := self._fault_of_lists(call)):
            return Route(name, False, reason)
        send = _described(call.sends)
        key = name, send, send if call.recvs is call.sends else _described(call.recvs), call.op, call.root
        if not (route := self._routes.get(key)):
            if len(self._routes) == _ROUTES_REMEMBERED:
                self._routes.clear()
            route = self._routes[key] = self._decide(*key)
        return route

    def _fault_of_lists(self, call: Call) -> str | None:
        shapes = ({(tensor.numel(), tensor.dtype) for tensor in side} for side in (call.sends, call.recvs))
        even = all(len(each) <= 1 for each in shapes)
        if call.may_be_uneven:
            if not (self._preferences.always or self._has_tuning(call.collective)):
                return "its splits may be uneven on another rank, and it was not tuned"
            # Every rank's parts have one length if each one's do, since a part has two ends.
            verdict = torch.tensor([even and call.sends[0].numel() == call.recvs[0].numel()])
            self.host_group.allreduce(verdict, dist.ReduceOp.MIN).wait()
            even = bool(verdict)
        return None if even else "its splits are uneven"

    def _has_tuning(self, collective: str) -> bool:
        return any(
            (each.collective, each.ranks) == (collective, self._size) for each in self._preferences.policy.tunings
        )

    def _decide(self, name: str, send: Tensor | None, recv: Tensor | None, op: str | None, root: int) -> Route:
        policy, always, spans_nodes, can_run = self._preferences
        either = recv or send
        assert either
        if not can_run:
            return Route(name, False, "a rank lacks CuPy")
        if not op:
            return Route(name, False, "orch has no such reduction")
        if spans_nodes and not (always or self._has_tuning(name)):
            return untuned_across_islands(name)
        try:
            own = own_buffers(COLLECTIVES[name], self._rank, self._size, root, send, either)
        except UsageError:
            return Route(name, False, f"orch cannot run it on these tensors of {either.dtype.name}")
        if not own.size:
            return Route(name, False, "its tensors are empty")
        comm = self._started(either.device)
        if either.device != self._order.device:
            return Route(name, False, "its tensors are on another GPU than the group's first")
        try:
            route = route_for(comm._situation(COLLECTIVES[name], own, root), own.dtype.name, policy, always)
        except UsageError:
            return Route(name, False, "orch has no plan for these ranks")
        if route.on_orch and (signature := (name, own.size, own.dtype.name, op, root)) not in self._compared:
            comm._calls.require_same(f"{name} ({op}, root {root}) on {own.size} bytes of {own.dtype.name}")
            self._compared.add(signature)
        return route

    def run(self, calls: Sequence[Call], is_async: bool) -> Any:
        """A call that is not `is_async` runs on the current stream, and needs no waiting for."""
        stream = self._order.branch_off() if is_async else self._order.take_turn(self._order.current())
        for call in calls:
            if not is_async or (_is_plain(call.sends) and (call.recvs is call.sends or _is_plain(call.recvs))):
                self._enqueue(call, stream.cuda_stream)
            else:
                with torch.cuda.stream(stream):  # for the copies
                    self._enqueue(call, stream.cuda_stream)
            if is_async:  # their memory is not reused before the work ends
                for tensor in call.sends if call.recvs is call.sends else (*call.sends, *call.recvs):
                    tensor.record_stream(stream)
        if not (is_async or self._waits_block):
            return _IN_STREAM_ORDER
        results = [tensor for call in calls for tensor in call.recvs]
        return Enqueued(self._order, stream, results, self.raise_if_failed, self._waits_block)

    def barrier(self) -> Enqueued:
        """As NCCL's, waiting for it holds the host."""
        assert self.comm
        self.comm.barrier(stream := self._order.take_turn(self._order.current()))
        return Enqueued(self._order, stream, [], self.raise_if_failed, blocks=True)

    def _enqueue(self, call: Call, stream: int) -> None:
        assert self.comm
        name, sends, recvs, op, root, _ = call
        send = recv = _joined(sends) if sends else None
        if recvs and recvs is not sends:
            recv = recvs[0] if _is_plain(recvs) else recvs[0].new_empty(sum(each.numel() for each in recvs))
        self.comm._call(name, COLLECTIVES[name], self._preferences.policy, send, recv, stream, root, op)
        if recvs and recv is not None and recv is not recvs[0]:
            for tensor, part in zip(recvs, recv.chunk(len(recvs)), strict=True):
                tensor.detach().copy_(part.view(tensor.shape))


def _is_plain(side: Sequence[Any]) -> bool:
    return len(side) == 1 and side[0].is_contiguous()


def _joined(side: Sequence[Any]) -> Any:
    return side[0] if _is_plain(side) else torch.cat([tensor.detach().reshape(-1) for tensor in side])


def _described(side: Sequence[Any]) -> Tensor | None:
    """One that has to be joined first gets no address, which no peer can reach."""
    if not side:
        return None
    first = side[0]
    address = first.data_ptr() if _is_plain(side) else 0
    return Tensor(address, first.nbytes * len(side), element_type(first.dtype), first.get_device())
