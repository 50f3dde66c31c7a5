"""A Communicator over the ranks of any process group, whose allreduce `torch.compile` can trace."""

import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from orch.communicator.communicator import Communicator
from orch.communicator.messages import GroupNames
from orch.communicator.store import StoreTransport

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, Communicator]" = weakref.WeakValueDictionary()


@torch.library.custom_op("orch::allreduce", mutates_args=["recv"])  # type: ignore[untyped-decorator]
def _allreduce(send: torch.Tensor | None, recv: torch.Tensor, op: str, communicator: int) -> None:
    """In place if there is no `send`."""
    Communicator.allreduce(_by_number[communicator], recv if send is None else send, recv, op=op)


class TraceableCommunicator(Communicator):
    def __init__(self, group: Any, device: int | None = None, timeout: float = 300, node: str | None = None) -> None:
        group = group or dist.group.WORLD
        names = GroupNames(dist.get_rank(group), dist.get_process_group_ranks(group), group.group_name)
        store = StoreTransport(group.get_group_store(), names, timeout)
        self._join(store, names, torch.cuda.current_device() if device is None else device, timeout, node)
        self._uses_torch = True
        self._number = next(_numbers)
        _by_number[self._number] = self

    def allreduce(self, tensor: Any, recv: Any = None, stream: Any = None, *, op: str = "sum") -> Any:
        if stream is not None or not torch.compiler.is_compiling():
            return super().allreduce(tensor, recv, stream, op=op)
        send, recv = (None, tensor) if recv is None or recv is tensor else (tensor, recv)
        _allreduce(send, recv, op, self._number)
        return recv
