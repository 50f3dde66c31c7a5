"""One member of a group: it hosts some ranks on one GPU, or on a node's processor."""

import platform
import socket
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from importlib import metadata, util
from typing import Protocol

import orch
from orch.agents import nvml
from orch.agents.cpu_backend import CpuBackend
from orch.agents.measure import Bench, Measurement, measure
from orch.agents.transport import Transport
from orch.errors import ResourceError
from orch.plans.layout import Layout
from orch.plans.program import Program
from orch.records import AgentInfo, Gpu, Settings

_PACKAGES = {
    "ray": ("ray",),
    "numpy": ("numpy",),
    "cupy": ("cupy", "cupy-cuda12x", "cupy-cuda13x"),
    "nccl": ("nvidia-nccl-cu12", "nvidia-nccl-cu13"),
}


class Backend(Protocol):
    gpu: Gpu | None
    versions: dict[str, str]
    islands: tuple[int, ...]  # of every agent in the group

    def bench(
        self, program: Program, layout: Layout, settings: Settings, deadline_s: float
    ) -> AbstractContextManager[Bench]: ...


def require_cupy() -> None:
    if not util.find_spec("cupy"):
        raise ResourceError(
            f"{socket.gethostname()} has a GPU, but CuPy is not installed there. In orch's source folder, run "
            f'pip install ".[cuda{min(13, nvml.driver_cuda_major())}]", or use --backend cpu.'
        )


def installed_versions() -> dict[str, str]:
    """Read from package records, so that CUDA need not start."""
    versions = {"orch": orch.__version__, "python": platform.python_version()}
    for library, packages in _PACKAGES.items():
        for package in packages:
            with suppress(metadata.PackageNotFoundError):
                versions[library] = metadata.version(package)
    return versions


def version_conflicts(machines: Mapping[str, Mapping[str, str]]) -> list[str]:
    conflicts = []
    for library in ("orch", "cupy", "nccl"):
        having = {versions[library]: name for name, versions in machines.items() if library in versions}
        if len(having) > 1:
            conflicts.append(
                f"{library} differs: " + ", ".join(f"{name} has {version}" for version, name in having.items())
            )
    return conflicts


def open_backend(name: str, transport: Transport, node: str) -> Backend:
    if name == "cpu":
        return CpuBackend(transport)
    require_cupy()
    from orch.agents.cuda.backend import CudaBackend

    return CudaBackend(transport, node)


class Agent:
    """All the agents of a group are created together, and then get the same calls."""

    def __init__(self, backend: str, transport: Transport, node: str = "") -> None:
        self._transport, self._node = transport, node
        self._backend = open_backend(backend, transport, node)

    def describe(self) -> AgentInfo:
        return AgentInfo(
            host=socket.gethostname(),
            node=self._node,
            gpu=self._backend.gpu,
            versions=installed_versions() | self._backend.versions,
            island=self._backend.islands[self._transport.index],
        )

    def load(self, program: Program, settings: Settings) -> None:
        self._program, self._settings = program, settings

    def measure(self, size: int, deadline_s: float) -> Measurement:
        """`deadline_s` bounds each wait inside a kernel."""
        layout = Layout.of(self._program.plan, size)
        with self._backend.bench(self._program, layout, self._settings, deadline_s) as bench:
            return measure(bench, self._settings, self._transport)
