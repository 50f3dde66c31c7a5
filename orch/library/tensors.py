"""What orch needs to know of a caller's arrays. CuPy and PyTorch are used only if the caller has them."""

import functools
import sys
from typing import Any, NamedTuple

from orch.dtypes import DATA_TYPES, DataType
from orch.errors import PlanError, UsageError
from orch.plans.checker.coverage import Coverage
from orch.plans.checker.verdict import examine, refusal
from orch.plans.collectives import Collective
from orch.plans.ir import USER_BUFFERS, Plan


class Tensor(NamedTuple):
    address: int
    nbytes: int
    dtype: DataType
    device: int


@functools.cache
def element_type(dtype: Any) -> DataType:
    name = str(dtype).removeprefix("torch.")
    if getattr(dtype, "hasobject", False) or not dtype.itemsize:
        raise UsageError(f"The data type {name} is not supported. Convert to an array of numbers.")
    return DATA_TYPES.get(name) or DataType(name, dtype.itemsize)


def is_torch(array: Any) -> bool:
    return hasattr(array, "data_ptr")


def on_device(array: Any, role: str) -> Tensor:
    if is_torch(array) and array.is_cuda:
        address, device, contiguous = array.data_ptr(), array.get_device(), array.is_contiguous()
    elif (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        address, device, contiguous = array.data.ptr, array.data.device_id, array.flags.c_contiguous
    else:
        kind = "a PyTorch tensor that is not on a GPU" if is_torch(array) else f"a {type(array).__name__}"
        raise UsageError(f"`{role}` is {kind}. Give a CuPy array or a PyTorch tensor on the GPU.")
    if not contiguous:
        raise UsageError(f"`{role}` is not contiguous. Pass a contiguous copy.")
    return Tensor(address, array.nbytes, element_type(array.dtype), device)


def stream_handle(stream: Any, of_torch: bool, device: int) -> int:
    """Without a stream, the current one of the library that made the array."""
    if stream is None:
        if of_torch:
            stream = sys.modules["torch"].cuda.current_stream(device)
        else:
            stream = sys.modules["cupy"].cuda.get_current_stream(device)
    handle = getattr(stream, "cuda_stream", None)
    handle = getattr(stream, "ptr", stream) if handle is None else handle
    if not isinstance(handle, int):
        raise UsageError(f"`stream` is a {type(stream).__name__}. Give a CuPy or PyTorch stream, or its handle.")
    return handle


def output_elements(collective: Collective, ranks: int, input_elements: int) -> int:
    inputs, outputs = (collective.parts(buffer, ranks) for buffer in USER_BUFFERS)
    if input_elements % inputs:
        raise UsageError(
            f"{collective.name} cuts its input into {ranks} equal parts, and it has {input_elements} elements. "
            f"Give a multiple of {ranks}."
        )
    return input_elements // inputs * outputs


def vetted(plan: Plan) -> Coverage:
    """A caller's data gets no data check, so a plan with an error is refused."""
    checked = examine(plan)
    if checked.report.verdict == "error":
        raise PlanError(refusal(checked.report))
    return Coverage(plan, checked)
