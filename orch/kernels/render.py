"""Renders one agent's part of a program as CUDA source. No text from the plan reaches the source."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orch.dtypes import DataType
from orch.errors import PlanError
from orch.kernels.bodies import lay_out
from orch.kernels.steps import STAMP, StepMaker
from orch.kernels.table import Formula, Formulas, Slot, stack_rows
from orch.kernels.workspace import number_counters
from orch.plans.ir import Buffer
from orch.plans.layout import PACKET_DATA_BYTES
from orch.plans.lowering.program import Program
from orch.plans.lowering.stamping import agent_blocks

KERNEL_NAME = "orch_plan"
CLOCK_SOURCE = (
    '#include "types.cuh"\nextern "C" __global__ void read_clock(u64* now) { *now = device_nanoseconds(); }\n'
)
# Each takes up to half a second to compile. A synthesised plan, whose blocks all differ, can have a thousand.
_MOST_INLINED_TRANSFERS = 24
_MOST_PAGE_SLOTS = 6000  # 48 KiB of shared memory


class Variant(NamedTuple):
    """Everything but the program that a kernel is compiled for."""

    dtype: DataType
    packet: str
    threads: int
    split: int = 1
    ragged: bool = False  # whether user buffers may be padded or misaligned
    traced: bool = False


@dataclass(frozen=True)
class Kernel:
    source: str
    rows: list[list[Slot]]  # the agent's blocks, phase after phase
    formulas: NDArray[np.int64]
    user_buffers: list[tuple[int, Buffer]]  # whose pointers a launch passes, in order


def render(program: Program, agent: int, variant: Variant) -> Kernel:
    formulas = Formulas(program.plan, number_counters(program), variant.split, variant.ragged)
    maker = StepMaker(formulas, program, variant.split, variant.traced)
    bodies = [lay_out(maker.steps(block)) for block in agent_blocks(program, agent)]
    numbers = {code: number for number, code in enumerate(sorted({body.code for body in bodies}))}
    rows = [[Slot(Formula(numbers[body.code])), *body.row[1:]] for body in bodies]
    page_slots = max((body.page_slots for body in bodies), default=1)
    if page_slots > _MOST_PAGE_SLOTS:
        raise PlanError(
            f"{program.plan.origin}: one op has more operands or channels than a thread block can hold "
            f"({_MOST_PAGE_SLOTS // 3:,} always fit). Cut it into several ops."
        )
    stacked = stack_rows(rows)
    buffers = {buffer for _, buffer in program.extents}
    double_scratch = program.plan.double_scratch and bool(buffers & {Buffer.SCRATCH, Buffer.PACKETS})
    constants = {
        "int THREADS": variant.threads,
        "int SPLIT": variant.split,
        "int PACKET_WORDS": PACKET_DATA_BYTES[variant.packet] // 4 if Buffer.PACKETS in buffers else 2,
        "int ROW": stacked.shape[1],
        "int PAGE": page_slots,
        "int BASES": len(formulas.user_buffers) + 1,
        "bool RAGGED": variant.ragged,
        "bool DOUBLE_SCRATCH": double_scratch,
        "bool COUNTS_LAUNCHES": double_scratch or Buffer.PACKETS in buffers,
    }
    transfers = sum(code.count("transfer<") for code in numbers)
    scope = "sys" if len(program.topology.island_agents(agent)) > 1 else "gpu"
    lines = [
        f'#define ORCH_SCOPE "{scope}"',
        *(["#define STEP __device__ __noinline__"] if transfers > _MOST_INLINED_TRANSFERS else []),
        '#include "types.cuh"',
        f"constexpr Type TYPE = Type::{variant.dtype.carrier.name};",
        *(f"constexpr {name} = {str(value).lower()};" for name, value in constants.items()),
        '#include "moves.cuh"',
        *(['#include "stamps.cuh"'] if variant.traced else []),
        "",
        # The bound holds a thread to 64 registers, on which the choice of block size relies.
        'extern "C" __global__ __launch_bounds__(1024, 1)',
        f"void {KERNEL_NAME}(const __grid_constant__ Arguments args) {{",
        "  if (!begin(args)) return;",
        *(["  u32 stamped = 0;", f"  {STAMP}"] if variant.traced else []),
        "  switch (u32(slot(0))) {",
        *(f"    case {number}:\n{textwrap.indent(code, ' ' * 6)}\n      return;" for code, number in numbers.items()),
        "  }",
        "}",
    ]
    return Kernel("\n".join(lines) + "\n", rows, stacked, list(formulas.user_buffers))


def render_pattern(dtype: DataType, reduction: str, divisor: int = 1) -> str:
    """The kernels that fill inputs and compare outputs."""
    return (
        '#include "types.cuh"\n'
        f"constexpr Type TYPE = Type::{dtype.name};\n"
        f"constexpr Reduction REDUCTION = Reduction::{reduction};\n"
        f"constexpr int DIVISOR = {divisor};\n"
        '#include "pattern.cuh"\n'
    )
