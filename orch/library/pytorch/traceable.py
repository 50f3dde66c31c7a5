"""A Communicator over the ranks of any process group, whose allreduce `torch.compile` can trace."""

import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from orch.library.communicator import Communicator, unique_id

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, Communicator]" = weakref.WeakValueDictionary()


@torch.library.custom_op("orch::allreduce", mutates_args=["recv"])  # type: ignore[untyped-decorator]
def _allreduce(send: torch.Tensor | None, recv: torch.Tensor, op: str, communicator: int) -> None:
    """In place if there is no `send`."""
    Communicator.allreduce(_by_number[communicator], recv if send is None else send, recv, op=op)


class TraceableCommunicator(Communicator):
    def __init__(self, group: Any, **options: Any) -> None:
        rank, shared = dist.get_rank(group), [None if dist.get_rank(group) else unique_id()]
        dist.broadcast_object_list(shared, group=group, group_src=0)
        assert shared[0]
        super().__init__(
            rank, dist.get_world_size(group), shared[0], **{"device": torch.cuda.current_device()} | options
        )
        self._number = next(_numbers)
        _by_number[self._number] = self

    def allreduce(self, tensor: Any, recv: Any = None, stream: Any = None, *, op: str = "sum") -> Any:
        if stream is not None or not torch.compiler.is_compiling():
            return super().allreduce(tensor, recv, stream, op=op)
        send, recv = (None, tensor) if recv is None or recv is tensor else (tensor, recv)
        _allreduce(send, recv, op, self._number)
        return recv
