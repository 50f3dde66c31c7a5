"""What the driver says about this machine's GPUs. Needs no CUDA context and no CuPy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

import pynvml

from orch.errors import ResourceError
from orch.records import Gpu


@contextmanager
def nvml_opened() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def visible_gpu_count() -> int:
    try:
        with nvml_opened():
            present: int = pynvml.nvmlDeviceGetCount()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return 0
    except pynvml.NVMLError as error:
        raise ResourceError(
            f"The NVIDIA driver is installed but fails: {error}. Fix it until nvidia-smi works, or use --backend cpu."
        ) from None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present

    def is_device(entry: str) -> bool:
        return entry.startswith(("GPU-", "MIG-")) or (entry.isdigit() and int(entry) < present)

    # CUDA stops at the first entry that names no device, such as -1.
    return len(list(takewhile(is_device, map(str.strip, visible.split(",")))))


def driver_cuda_major() -> int:
    with nvml_opened():
        return int(pynvml.nvmlSystemGetCudaDriverVersion()) // 1000


def describe_gpu(pci_bus_id: str) -> Gpu:
    """CUDA and NVML number devices differently, so a GPU is found by its bus id."""
    with nvml_opened():
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        except pynvml.NVMLError_NotSupported:  # a GPU that shares the host's memory
            memory = 0
        return Gpu(
            pynvml.nvmlDeviceGetName(handle),
            pynvml.nvmlDeviceGetUUID(handle),
            memory,
            pynvml.nvmlSystemGetDriverVersion(),
        )
