"""Memory that a group's peers can reach, for a program's own tensors and for FSDP2's."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from orch.errors import UsageError
from orch.library.pytorch.group import OrchGroup
from orch.plans.layout import round_up
from orch.runtime.hardware import IPC_GRANULE


def _of_orch(group: Any) -> OrchGroup:
    group = group or dist.group.WORLD
    if not isinstance(group, OrchGroup):
        raise UsageError('The group is not one of orch\'s. Call init_process_group("orch") first.')
    return group


def empty(shape: int | Sequence[int], dtype: Any, group: Any = None) -> Any:
    """A tensor on the current GPU, on which the group's collectives copy nothing. Collective."""
    return _of_orch(group).runner.empty(shape, dtype)


class _Lease:
    """PyTorch holds it for as long as any tensor uses the memory."""

    def __init__(self, memory: Any) -> None:
        self.__cuda_array_interface__, self._memory = memory.__cuda_array_interface__, memory


@dataclass
class _Slot:
    memory: Any
    lease: "weakref.ref[_Lease] | None" = None


class _Pool:
    """Like PyTorch's allocator, it hands a freed buffer out again only on the stream that it was made for."""

    def __init__(self, group: OrchGroup) -> None:
        self._group = group
        self._slots: dict[tuple[int, int], list[_Slot]] = defaultdict(list)

    def allocate(self, size: Sequence[int], *, dtype: Any, device: Any) -> Any:
        length = math.prod(size) * dtype.itemsize
        if torch.device(device).type != "cuda" or not length:
            return torch.empty(*size, dtype=dtype, device=device)
        capacity = round_up(length, IPC_GRANULE)
        slots = self._slots[torch.cuda.current_stream().cuda_stream, capacity]
        # Each rank's buffer must meet the same ones of its peers every time, whenever Python freed them there.
        free = torch.tensor([not (slot.lease and slot.lease()) for slot in slots] + [True])
        self._group.runner.host_group.allreduce(free, dist.ReduceOp.MIN).wait()
        if (position := free.tolist().index(True)) == len(slots):
            slots.append(_Slot(empty(capacity, torch.uint8, self._group)))
        lease = _Lease(slots[position].memory)
        slots[position].lease = weakref.ref(lease)
        return torch.as_tensor(lease, device=device)[:length].view(dtype).view(*size)


class _AllGather(_Pool):
    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, async_op: bool = False) -> Any:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(output_tensor, input_tensor, group=group, async_op=async_op)


class _ReduceScatter(_Pool):
    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, op: Any, async_op: bool = False) -> Any:
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)


def lend_buffers(model: Any, group: Any = None) -> None:
    """Gives each part of a model that `fully_shard` has wrapped buffers that need no copy.

    `group` is the one that it is sharded over, by default the world.
    """
    from torch.distributed.fsdp import FSDPModule

    if not (sharded := [module for module in model.modules() if isinstance(module, FSDPModule)]):
        raise UsageError("No part of the model is sharded. Call fully_shard on it first.")
    gathering, scattering = _AllGather(_of_orch(group)), _ReduceScatter(_of_orch(group))
    for module in sharded:
        module.set_custom_all_gather(gathering)
        module.set_custom_reduce_scatter(scattering)
