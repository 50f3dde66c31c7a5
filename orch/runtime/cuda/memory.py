"""Device memory outside CuPy's pool, since IPC exports whole allocations."""

import ctypes
import os
import uuid
from collections.abc import Hashable, Mapping
from typing import Any, Generic, TypeVar

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from orch.errors import OutOfMemoryError
from orch.plans.layout import round_up
from orch.runtime.hardware import IPC_GRANULE
from orch.runtime.transport import Transport, all_gather, barrier
from orch.sizes import describe_bytes

Key = TypeVar("Key", bound=Hashable)
_PROCESS_SALT = uuid.uuid4().hex


def process_identity() -> str:
    """Unlike a process id, it differs between containers and hosts."""
    return f"{_PROCESS_SALT}-{os.getpid()}"


def require_free(needed: int) -> None:
    free, _ = runtime.memGetInfo()
    if needed > free:
        raise OutOfMemoryError(
            f"it needs {describe_bytes(needed)} of GPU memory, and {describe_bytes(free)} are free. "
            "Use a smaller size, or more GPUs."
        )


def upload(address: int, array: NDArray[Any], stream: Any) -> None:
    if array.nbytes:
        stream.synchronize()
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream.ptr)
        stream.synchronize()


def download(address: int, count: int, dtype: Any, stream: Any) -> NDArray[Any]:
    array = np.empty(count, dtype)
    stream.synchronize()  # the copy would wait too, but without watching NCCL
    runtime.memcpyAsync(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
    stream.synchronize()
    return array


class HostWords:
    """Zeroed host memory that kernels write, and that the host reads without synchronising."""

    def __init__(self, count: int) -> None:
        self.address: int = runtime.hostAlloc(4 * count, runtime.hostAllocMapped | runtime.hostAllocPortable)
        self.words = (ctypes.c_uint32 * count).from_address(self.address)
        ctypes.memset(self.address, 0, 4 * count)

    def free(self) -> None:
        runtime.freeHost(self.address)


class IslandMemory(Generic[Key]):
    """Zeroed allocations of this agent, and those of its island's other agents mapped beside them.

    Creating and freeing it are collective.
    """

    def __init__(self, lengths: Mapping[Key, int], transport: Transport, island: list[int], stream: Any) -> None:
        self._transport = transport
        exported = len(island) > 1
        self._own = {
            key: runtime.malloc(round_up(max(length, 1), IPC_GRANULE if exported else 1))
            for key, length in lengths.items()
        }
        for key, address in self._own.items():
            runtime.memsetAsync(address, 0, lengths[key], stream.ptr)
        stream.synchronize()
        self.addresses: dict[Key, int] = dict(self._own)
        self._mapped: list[int] = []
        handles = {key: (address, runtime.ipcGetMemHandle(address)) for key, address in self._own.items() if exported}
        offers = all_gather(transport, (process_identity(), handles))
        for process, offered in (offers[peer] for peer in island):
            for key, (address, handle) in offered.items():
                if process != process_identity():
                    address = runtime.ipcOpenMemHandle(handle)
                    self._mapped.append(address)
                self.addresses[key] = address

    def unmap(self) -> None:
        """Every mapping is closed before its owner frees it."""
        cupy.cuda.Device().synchronize()
        for address in self._mapped:
            runtime.ipcCloseMemHandle(address)
        barrier(self._transport)

    def free(self) -> None:
        self.unmap()
        for address in self._own.values():
            runtime.free(address)
