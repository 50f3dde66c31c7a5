"""Kernel launches through the driver, for the attributes that CuPy cannot set."""

import ctypes
import functools
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
from cupy.cuda import driver, runtime
from numpy.typing import NDArray

from orch.errors import ResourceError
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
def _driver() -> Any:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchKernelEx.argtypes = (ctypes.c_void_p,) * 4
    return library


@contextmanager
def explained_cuda_errors() -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        raise ResourceError(
            f"CUDA failed on {socket.gethostname()}: {error}. Run 'orch doctor' to test the GPU and its driver."
        ) from error


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and load modules while its caller captures a graph."""
    mode = ctypes.c_int(runtime.streamCaptureModeRelaxed)
    driver.check_status(_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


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
        self._arguments = arguments  # the driver reads them through a bare address
        self._parameters = ctypes.c_void_p(arguments.ctypes.data)
        self._call = functools.partial(
            _driver().cuLaunchKernelEx,
            ctypes.addressof(self._configuration),
            function.ptr,
            ctypes.addressof(self._parameters),
            None,
        )

    def __call__(self, stream: int) -> None:
        self._configuration.stream = stream
        if status := self._call():
            driver.check_status(status)
