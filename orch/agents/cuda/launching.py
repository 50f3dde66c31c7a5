"""Kernel launches through the driver, for the attributes that CuPy cannot set."""

import ctypes
import functools
from typing import Any

import cupy
from cupy.cuda import driver
from numpy.typing import NDArray

from orch.kernels.compiler import compile_cubin

_COOPERATIVE = 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_int), ("rest", ctypes.c_char * 60))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _launch_function() -> Any:
    function = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
    function.argtypes = (ctypes.c_void_p,) * 4
    return function


@functools.cache
def load_module(source: str, device: int) -> Any:
    """Modules stay loaded, since a caller's graph may still hold their kernels."""
    module = cupy.cuda.Module()
    module.load(compile_cubin(source, cupy.cuda.Device(device).compute_capability))
    return module


class KernelLaunch:
    """A launch with everything but its stream prepared. `arguments` is the kernel's one parameter."""

    def __init__(
        self, function: Any, blocks: int, threads: int, arguments: NDArray[Any], cooperative: bool, early: bool
    ) -> None:
        """`early` lets the kernel start before its predecessor ends. It then waits for that itself."""
        ids = [_COOPERATIVE] * cooperative + [_PROGRAMMATIC_STREAM_SERIALIZATION] * early
        attributes = (_Attribute * 2)(*(_Attribute(number, 1) for number in ids))
        self._configuration = _Configuration((blocks, 1, 1), (threads, 1, 1), 0, None, attributes, len(ids))
        self._arguments = arguments
        self._parameters = ctypes.c_void_p(arguments.ctypes.data)
        self._call = functools.partial(
            _launch_function(),
            ctypes.addressof(self._configuration),
            function.ptr,
            ctypes.addressof(self._parameters),
            None,
        )

    def __call__(self, stream: int) -> None:
        self._configuration.stream = stream
        if status := self._call():
            driver.check_status(status)
