"""Runs all of a plan's ranks on the caller's arrays, in one launch on their GPU."""

from typing import Any

import cupy
from cupy.cuda import runtime

from orch.library.cuda.calls import Launch, PreparedCalls
from orch.library.tensors import is_torch, on_device, stream_handle
from orch.plans.collectives import receivers_of
from orch.plans.ir import Plan
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.launching import relaxed_capture
from orch.runtime.transport import Alone
from orch.settings import Geometry

_DEADLINE_SECONDS = 30
_prepared: dict[
    tuple[int, int], PreparedCalls
] = {}  # by device and stream, since a workspace serves one launch at a time


def execute_on_device(
    plan: Plan, inputs: list[Any], shape: tuple[int, ...], geometry: Geometry, op: str, stream: Any
) -> list[Any]:
    sends = [on_device(array, "inputs") for array in inputs]
    device = sends[0].device
    with cupy.cuda.Device(device):
        outputs = [array.new_empty(shape) if is_torch(array) else cupy.empty(shape, array.dtype) for array in inputs]
        if not sends[0].nbytes:
            return outputs
        recvs = [on_device(array, "outputs") for array in outputs]
        handle = stream_handle(stream, is_torch(inputs[0]), device)
        if (device, handle) not in _prepared:
            with relaxed_capture():
                _prepared[device, handle] = PreparedCalls(CudaGroup(Alone(), ""), _DEADLINE_SECONDS)
        calls, call = _prepared[device, handle], (plan.digest, geometry, op, *sends, *recvs)
        if not calls.repeat(call, handle):
            size = max(sends[0].nbytes, recvs[0].nbytes)
            calls.prepare(call, Launch(plan, geometry, op, sends[0].dtype.carrier.name, size), sends, recvs)
            calls.repeat(call, handle)
        for rank in set(range(plan.ranks)).difference(receivers_of(plan)):
            runtime.memsetAsync(recvs[rank].address, 0, recvs[rank].nbytes, handle)
    return outputs
