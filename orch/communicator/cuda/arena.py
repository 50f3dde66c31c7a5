"""The memory that workspaces are cut from. Peers map it in large segments, so a new call seldom makes hosts meet."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

import cupy
from cupy.cuda import runtime

from orch.plans.layout import round_up
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.memory import IslandMemory
from orch.runtime.hardware import IPC_GRANULE

SEGMENT_BYTES = 64 << 20
ALIGNMENT = 512
_HEADROOM_BYTES = 64 << 20  # for loading kernels, and for small tables


class ArenaPiece(NamedTuple):
    addresses: dict[int, int]  # by agent of the island
    place: tuple[int, int]  # its segment and its offset, which are the same on every agent


@dataclass
class _Segment:
    memory: IslandMemory[int]
    length: int
    used: int = 0


class Arena:
    """Every agent takes the same lengths in the same order, and so finds its peers' pieces without asking."""

    def __init__(self, group: CudaGroup) -> None:
        self._group = group
        self._segments: list[_Segment] = []

    @property
    def allocations(self) -> list[IslandMemory[int]]:
        return [segment.memory for segment in self._segments]

    def has_room(self, length: int) -> bool:
        return any(segment.used + length <= segment.length for segment in self._segments)

    def grow(self, length: int) -> None:
        """Adds a segment of at least this length. It is collective, and fails on all agents if it fails on one."""
        transport = self._group.transport
        length = max(round_up(length, IPC_GRANULE), SEGMENT_BYTES if transport.size > 1 else 0)
        self._segments.append(_Segment(self._group.allocate({transport.index: length}), length))

    def take(self, length: int) -> ArenaPiece:
        """Returns zeroed memory that is kept until the group closes. There must be room for it."""
        number, segment = next(each for each in enumerate(self._segments) if each[1].used + length <= each[1].length)
        offset, segment.used = segment.used, round_up(segment.used + length, ALIGNMENT)
        return ArenaPiece(
            {agent: start + offset for agent, start in segment.memory.addresses.items()}, (number, offset)
        )


def reclaim_cached_memory(needed: int) -> None:
    """PyTorch and CuPy keep what their arrays have freed, and give it back only if they are asked to."""
    free, _ = runtime.memGetInfo()
    if free >= needed + _HEADROOM_BYTES:
        return
    cupy.get_default_memory_pool().free_all_blocks()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
