"""Runs a plan on one array for each rank, in this process."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from orch.dtypes import DATA_TYPES
from orch.errors import UsageError
from orch.library.tensors import on_device, output_elements, type_name, vetted
from orch.plans.collectives import collective_of
from orch.plans.formats.loader import PlanLike, as_plan
from orch.plans.ir import Buffer, Plan
from orch.plans.layout import Layout
from orch.plans.lowering.lower import lower
from orch.plans.lowering.program import Topology
from orch.runtime.cpu.executor import CpuExecutor
from orch.runtime.installation import require_cupy
from orch.runtime.transport import Alone
from orch.settings import Geometry, make_geometry


def execute(
    plan: PlanLike,
    inputs: Sequence[Any],
    *,
    stream: Any = None,
    threads: int | None = None,
    split: int = 1,
    packet: str = "ll16",
) -> list[Any]:
    """Returns each rank's output as a new array, and leaves the inputs as they are.

    NumPy arrays run on the CPU. CuPy arrays and PyTorch tensors run on their GPU, in order on the stream.
    """
    plan, inputs = as_plan(plan), list(inputs)
    geometry = make_geometry(threads, split, packet)
    if len(inputs) != plan.ranks:
        raise UsageError(
            f"{plan.origin} has {plan.ranks} ranks, and `inputs` has {len(inputs)} arrays. Give one a rank."
        )
    kinds = [_describe(array, rank) for rank, array in enumerate(inputs)]
    if odd := [rank for rank, kind in enumerate(kinds) if kind != kinds[0]]:
        raise UsageError(f"inputs[0] is {kinds[0]}, and inputs[{odd[0]}] is {kinds[odd[0]]}. Make them alike.")
    first = inputs[0]
    type_name(first.dtype)
    shape = _output_shape(tuple(first.shape), output_elements(collective_of(plan), plan.ranks, math.prod(first.shape)))
    if isinstance(first, np.ndarray):
        return _on_cpu(plan, inputs, shape, geometry)
    require_cupy()
    from orch.library.cuda.one_device import execute_on_device

    return execute_on_device(plan, inputs, shape, geometry, stream)


def _describe(array: Any, rank: int) -> str:
    where = "the host" if isinstance(array, np.ndarray) else f"GPU {on_device(array, f'inputs[{rank}]').device}"
    return f"{array.dtype} of shape {tuple(array.shape)} on {where}"


def _output_shape(shape: tuple[int, ...], elements: int) -> tuple[int, ...]:
    """The first axis grows or shrinks. If it cannot, the output is flat."""
    if math.prod(shape) == elements:
        return shape
    row = math.prod(shape[1:])
    return (elements // row, *shape[1:]) if elements % row == 0 else (elements,)


def _on_cpu(plan: Plan, inputs: list[Any], shape: tuple[int, ...], geometry: Geometry) -> list[Any]:
    if not inputs[0].size:
        return [np.empty(shape, array.dtype) for array in inputs]
    dtype = DATA_TYPES[type_name(inputs[0].dtype)]
    size = max(inputs[0].size, math.prod(shape)) * dtype.size
    checked = vetted(plan).admit(size)
    layout = Layout.of(plan, size)
    executor = CpuExecutor(lower(plan, Topology.together(plan.ranks), checked), layout, dtype, geometry.packet, Alone())
    for rank, array in enumerate(inputs):
        executor.user_buffer(rank, Buffer.INPUT)[:] = np.asarray(array).reshape(layout.input_parts, -1)
    executor.launch()
    return [executor.user_buffer(rank, Buffer.OUTPUT).copy().reshape(shape) for rank in range(plan.ranks)]
