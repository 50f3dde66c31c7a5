"""One agent's kernels for a program. They serve every size."""

from collections.abc import Iterable
from typing import Any

from cupy.cuda import driver

from orch.dtypes import DATA_TYPES
from orch.kernels.compiler import compile_cubin
from orch.kernels.geometry import (
    THREADS_PER_MULTIPROCESSOR,
    Fit,
    Slicing,
    resident_threads,
    slice_layout,
    too_many_blocks,
)
from orch.kernels.render import KERNEL_NAME, Kernel, Variant, render
from orch.kernels.workspace import WorkspaceMap, number_counters
from orch.plans.layout import UNIT, Layout, require_splittable
from orch.plans.lowering.program import Program
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.launching import load_module
from orch.settings import Geometry


class CompiledProgram:
    def __init__(self, program: Program, dtype: str, geometry: Geometry, group: CudaGroup) -> None:
        require_splittable(program.plan, geometry.split)
        self.program, self.group = program, group
        self.agent = group.transport.index
        self.ranks = program.topology.ranks_of(self.agent)
        self.split = geometry.split
        phases, agents = program.phases, range(group.transport.size)
        widest = [max(len(program.blocks_on(agent, phase)) for phase in phases) * self.split for agent in agents]
        resident = [sum(widest[peer] for peer in group.sharing_device_with(agent)) for agent in agents]
        # The slicing depends on the block size, so every agent takes the same one.
        self.threads = min(
            resident_threads(geometry.threads or program.plan.threads, resident[agent], member.multiprocessors)
            for agent, member in enumerate(group.members)
        )
        self.blocks = sum(len(program.blocks_on(self.agent, phase)) for phase in phases) * self.split
        self._resident = resident[self.agent]
        # A launch that is resident early must not take the room of another agent's current one.
        room = THREADS_PER_MULTIPROCESSOR // self.threads * group.own.multiprocessors
        self.may_overlap = self._resident == widest[self.agent] or 2 * self._resident <= room
        self._variant = Variant(DATA_TYPES[dtype], geometry.packet, self.threads, self.split)
        self.counters = number_counters(program)
        self._kernels: dict[tuple[Fit, bool], tuple[Kernel, Any]] = {}

    def kernel(self, fit: Fit, traced: bool = False) -> tuple[Kernel, Any]:
        """The rendered kernel and its loaded function. Tracing leaves its table as it is."""
        if (fit, traced) not in self._kernels:
            kernel = render(self.program, self.agent, self._variant._replace(fit=fit, traced=traced))
            function = load_module(kernel.source, self.group.device.id).get_function(KERNEL_NAME)
            per_multiprocessor = driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, self.threads, 0)
            if self._resident > (most := per_multiprocessor * self.group.own.multiprocessors):
                raise too_many_blocks(self._resident, most)
            self._kernels[fit, traced] = kernel, function
        return self._kernels[fit, traced]

    def precompile(self, layout: Layout) -> None:
        """Fills the cache on disk. Safe on any thread, since it does not touch the GPU."""
        variant = self._variant._replace(fit=self.fit(layout))
        compile_cubin(render(self.program, self.agent, variant).source, str(self.group.capability))

    def slicing(self, layout: Layout) -> Slicing:
        return slice_layout(layout, self.threads, self.split)

    def _is_padded(self, layout: Layout) -> bool:
        return self.slicing(layout).layout.padded_part_bytes != layout.part_bytes

    def needs_padded_copies(self, layout: Layout) -> bool:
        """A kernel skips padding. A plan that puts real data there runs on copies of the user buffers that have it."""
        return self.program.safeguards.moves_padding and self._is_padded(layout)

    def fit(self, layout: Layout, pointers: Iterable[int] = ()) -> Fit:
        if self.needs_padded_copies(layout):
            return Fit.EVEN
        if any(address % UNIT for address in pointers) or (
            layout.size > layout.part_bytes and layout.part_bytes % UNIT
        ):
            return Fit.MISALIGNED
        return Fit.PADDED if self._is_padded(layout) else Fit.EVEN

    def workspace_map(self, capacity: Layout) -> WorkspaceMap:
        program, chunk_bytes = self.program, self.slicing(capacity).layout.chunk_bytes
        holds_copies = program.safeguards.moves_padding and (program.sizes_vary or self._is_padded(capacity))
        return WorkspaceMap(program, self.counters, self.split, chunk_bytes, holds_copies)

    def workspace_bytes(self, capacity: Layout) -> int:
        total_bytes = self.workspace_map(capacity).total_bytes
        return sum(total_bytes[rank] for rank in self.ranks)
