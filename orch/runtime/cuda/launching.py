"""Kernel launches through the driver, for the attributes that CuPy cannot set."""

import functools
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as cuda
from cupy.cuda import driver, runtime
from numpy.typing import NDArray

from orch.errors import ResourceError
from orch.kernels.compiler import compile_cubin
from orch.runtime.cuda.nccl import Enqueue

_COOPERATIVE = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
_EARLY_START = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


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
    status, mode = cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    driver.check_status(status)
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(mode)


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
        together, ahead = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
        together.id, together.value.cooperative = _COOPERATIVE, 1
        ahead.id, ahead.value.programmaticStreamSerializationAllowed = _EARLY_START, 1
        attributes = [together] * cooperative + [ahead] * early
        self._configuration = launch = cuda.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = blocks, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
        launch.attrs, launch.numAttrs = attributes, len(attributes)
        # The driver reads both arrays through bare addresses, so they must live as long as this does.
        self._arguments, self._parameters = arguments, np.array([arguments.ctypes.data], np.uint64)
        self._call = functools.partial(
            cuda.cuLaunchKernelEx, launch, cuda.CUfunction(function.ptr), self._parameters.ctypes.data, 0
        )

    def __call__(self, stream: int) -> None:
        self._configuration.hStream = stream
        (status,) = self._call()
        if status:
            driver.check_status(status)


def device_copy(destination: int, source: int, length: int) -> Enqueue:
    return functools.partial(runtime.memcpyAsync, destination, source, length, runtime.memcpyDeviceToDevice)


def in_turn(steps: list[Enqueue]) -> Enqueue:
    def enqueue(stream: int) -> None:
        for step in steps:
            step(stream)

    return steps[0] if len(steps) == 1 else enqueue
