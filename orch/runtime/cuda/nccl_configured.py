"""A communicator that is held to one algorithm, protocol and number of channels. CuPy cannot configure one."""

import ctypes
from collections.abc import Callable
from typing import Any

from orch.environment import environment
from orch.records import NcclChoice
from orch.runtime.cuda.nccl import nccl_library

_UNSET = -(2**31)
_POINTER, _COUNT, _NUMBER = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Config(ctypes.Structure):
    """As in NCCL 2.17. Later releases take its size and version, and use defaults for the rest."""

    _fields_ = (
        ("size", _COUNT),
        *((name, ctypes.c_uint) for name in ("magic", "version")),
        *((name, _NUMBER) for name in ("blocking", "cluster_size", "least_channels", "most_channels")),
        ("network", ctypes.c_char_p),
    )


class _UniqueId(ctypes.Structure):
    _fields_ = (("content", ctypes.c_ubyte * 128),)


def _function(name: str, *types: Any) -> Callable[..., None]:
    native = ctypes.CDLL("libnccl.so.2")[name]
    native.argtypes = types

    def call(*arguments: Any) -> None:
        if status := native(*arguments):
            raise nccl_library().NcclError(status)

    return call


class ConfiguredCommunicator:
    """It has those methods of CuPy's communicator that NCCL's own collectives need."""

    def __init__(self, choice: NcclChoice, size: int, unique_id: bytes, rank: int) -> None:
        self._handle = _POINTER()
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21700, _UNSET, _UNSET, _UNSET, choice.channels, None)
        start = _function("ncclCommInitRankConfig", _POINTER, _NUMBER, _UniqueId, _NUMBER, _POINTER)
        # Unlike NCCL's numbers, these two are read anew for each communicator.
        with environment({"NCCL_ALGO": str(choice.algorithm), "NCCL_PROTO": str(choice.protocol)}):
            start(ctypes.byref(self._handle), size, _UniqueId.from_buffer_copy(unique_id), rank, ctypes.byref(config))
        self.allGather = self._collective("ncclAllGather", 1)
        self.allReduce = self._collective("ncclAllReduce", 2)
        self.reduceScatter = self._collective("ncclReduceScatter", 2)
        self.broadcast = self._collective("ncclBroadcast", 2)
        self.reduce = self._collective("ncclReduce", 3)
        self._ask = _function("ncclCommGetAsyncError", _POINTER, _POINTER)

    def _collective(self, name: str, numbers: int) -> Callable[..., None]:
        """`numbers` counts its type, reduction and root."""
        function = _function(name, _POINTER, _POINTER, _COUNT, *[_NUMBER] * numbers, _POINTER, _POINTER)
        return lambda *arguments: function(*arguments[:-1], self._handle, arguments[-1])

    def check_async_error(self) -> None:
        status = _NUMBER()
        self._ask(self._handle, ctypes.byref(status))
        if status.value:
            raise nccl_library().NcclError(status.value)

    def abort(self) -> None:
        _function("ncclCommAbort", _POINTER)(self._handle)
