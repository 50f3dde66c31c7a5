"""The memory behind `Communicator.empty`, which the rank's peers have mapped."""

import math
import sys
import weakref
from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import cupy
from cupy.cuda import runtime

from orch.library.tensors import Tensor, is_torch_type
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.launching import explained_cuda_errors, relaxed_capture
from orch.runtime.cuda.memory import IslandMemory, require_free
from orch.runtime.transport import agreed, all_gather

_START = attrgetter("start")


@dataclass(eq=False)
class _Allocation:
    start: int
    length: int
    number: int  # the same on every rank
    memory: IslandMemory[int]


class ReachableMemory:
    """Nothing is freed before `close`, so an address always means the same to every peer."""

    def __init__(self, group: CudaGroup) -> None:
        self._group = group
        self._in_order: list[_Allocation] = []
        self._by_start: list[_Allocation] = []

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Collective. `dtype` is PyTorch's or NumPy's."""
        group, length = self._group, math.prod(shape) * dtype.itemsize
        with explained_cuda_errors(), relaxed_capture():
            agreed(group.transport, partial(require_free, length))
            memory = group.allocate({group.transport.index: length})
        allocation = _Allocation(memory.addresses[group.transport.index], length, len(self._in_order), memory)
        self._in_order.append(allocation)
        insort(self._by_start, allocation, key=_START)
        owned = cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(allocation.start, length, allocation, group.device.id), 0
        )
        if not is_torch_type(dtype):
            return cupy.ndarray(shape, dtype, owned)
        torch, device = sys.modules["torch"], f"cuda:{group.device.id}"
        if not length:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.as_tensor(cupy.ndarray(length, "uint8", owned), device=device).view(dtype).view(shape)

    def holds(self, tensor: Tensor | None) -> bool:
        return bool(tensor and self._around(tensor.address, tensor.nbytes))

    def _around(self, address: int, length: int) -> _Allocation | None:
        position = bisect_right(self._by_start, address, key=_START)
        found = self._by_start[position - 1] if position else None
        return found if found and address + length <= found.start + found.length else None

    def counterparts(self, addresses: Sequence[int]) -> dict[int, list[int]]:
        """Collective. Where this rank finds the memory that each rank of its island has named."""
        own = [(each.number, address - each.start) for address in addresses if (each := self._around(address, 1))]
        places = all_gather(self._group.transport, own)
        return {
            rank: [self._in_order[number].memory.addresses[rank] + offset for number, offset in places[rank]]
            for rank in self._group.island
        }

    def close(self) -> None:
        """Collective. An allocation lives on for as long as the caller's arrays use it."""
        for allocation in self._in_order:
            allocation.memory.unmap()
            weakref.finalize(allocation, runtime.free, allocation.start).atexit = False
        self._in_order, self._by_start = [], []
