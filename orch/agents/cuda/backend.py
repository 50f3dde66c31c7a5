"""Checks and times programs on an agent's GPU."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import cupy
from cupy.cuda import driver, nvrtc, runtime

from orch.agents import nvml
from orch.agents.cuda.bench import CudaBench, buffer_lengths
from orch.agents.cuda.compiled import CompiledProgram
from orch.agents.cuda.executor import CudaExecutor
from orch.agents.cuda.group import CudaGroup
from orch.agents.cuda.memory import require_free
from orch.agents.transport import Transport
from orch.dtypes import DATA_TYPES
from orch.errors import ResourceError
from orch.plans.layout import Layout
from orch.plans.program import Program
from orch.records import Gpu, Settings


@contextmanager
def explained_cuda_errors() -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        raise ResourceError(
            f"CUDA failed on {socket.gethostname()}: {error}. Run 'orch doctor' to test the GPU and its driver."
        ) from error


def _nvrtc_version() -> str:
    try:
        return ".".join(map(str, nvrtc.getVersion()))
    except RuntimeError as error:
        raise ResourceError(
            f"NVRTC is missing on {socket.gethostname()}. In orch's source folder, run "
            f'pip install ".[cuda{runtime.runtimeGetVersion() // 1000}]".'
        ) from error


class CudaBackend:
    def __init__(self, transport: Transport, node: str) -> None:
        with explained_cuda_errors():
            self.group = CudaGroup(transport, node)
        self.gpu: Gpu | None = nvml.describe_gpu(self.group.own.pci_bus_id)
        self.islands = self.group.islands
        self.versions = {"cupy": cupy.__version__, "nvrtc": _nvrtc_version()}
        self._last: tuple[Program, Settings, CompiledProgram] | None = None

    def _compiled(self, program: Program, settings: Settings) -> CompiledProgram:
        if not self._last or self._last[0] is not program or self._last[1] != settings:
            self._last = program, settings, CompiledProgram(program, settings, self.group)
        return self._last[2]

    @contextmanager
    def bench(self, program: Program, layout: Layout, settings: Settings, deadline_s: float) -> Iterator[CudaBench]:
        """Freeing is collective, so after an error the memory is left to die with the agent."""
        with explained_cuda_errors():
            self.group.device.use()
            compiled = self._compiled(program, settings)
            workspace_bytes = compiled.workspace_map(layout).total_bytes
            require_free(
                sum(buffer_lengths(program.plan, layout, compiled.ranks).values())
                + sum(workspace_bytes[rank] for rank in compiled.ranks)
            )
            bench = CudaBench(program.plan, layout, DATA_TYPES[settings.dtype], compiled.ranks, self.group)
            executor = CudaExecutor(compiled, layout, deadline_s)
            bench.use(executor.bind(layout, bench.pointers), executor.raise_if_gave_up, compiled.threads)
            yield bench
            executor.free()
            bench.free()
