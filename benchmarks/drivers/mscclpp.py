"""MSCCL++'s executor, on a bench's buffers."""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.drivers.building import built, call
from orch.agents.cuda.bench import CudaBench
from orch.plans.ir import USER_BUFFERS
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.nccl import Enqueue
from orch.runtime.transport import all_gather, barrier

_EXECUTOR = "src/core/executor/executor.cc"
# It keeps these for each process. Here a rank is a thread, so that ranks run side by side, and each needs its own.
_FOR_EACH_THREAD = {_EXECUTOR: "uint32_t flag", "src/core/gpu_utils.cc": "std::shared_ptr<GpuStreamPool> g"}
_leaving = threading.Lock()  # each rank stops the same thread of its library, and two at once would hang


def build(checkout: Path, architecture: str) -> Path:
    """Needs the headers of libnuma and of nlohmann's JSON library. Its own CMake files would download the latter."""
    if not (checkout / _EXECUTOR).exists():
        sys.exit(f"{checkout} holds no {_EXECUTOR}. Name a checkout of MSCCL++, such as its commit 1f5f065d.")
    core, include = checkout / "src/core", checkout / "include"

    def recipe(folder: Path) -> tuple[list[Path], list[str]]:
        (folder / "mscclpp").mkdir(exist_ok=True)
        (folder / "mscclpp/version.hpp").write_text(
            re.sub(r"@\w+@", "0", (include / "mscclpp/version.hpp.in").read_text())
        )
        sources = {path: path for path in sorted(core.rglob("*.c[cpu]*"))}
        for name, variable in _FOR_EACH_THREAD.items():
            sources[checkout / name] = copy = folder / Path(name).name
            copy.write_text((checkout / name).read_text().replace(f"static {variable}", f"thread_local {variable}"))
        includes = (f"-I{path}" for path in (folder, include, core / "include", core))
        return list(sources.values()), ["-std=c++20", "-DMSCCLPP_USE_CUDA", *includes, "-lnuma"]

    return built("mscclpp", [*core.rglob("*"), *include.rglob("*")], architecture, recipe)


def load(path: Path) -> ctypes.CDLL:
    os.environ["MSCCLPP_SOCKET_IFNAME"] = "lo"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):  # not linked, so that it builds where there is no GPU
        ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(path))


def peers(library: ctypes.CDLL, group: CudaGroup, bench: CudaBench) -> Iterator[tuple[str, Enqueue]]:
    """Collective. Its flags are fixed in a graph, which must therefore hold an even number of launches."""
    rank, ranks = group.transport.index, group.transport.size
    unique_id, joined = ctypes.create_string_buffer(library.unique_id_bytes()), ctypes.c_size_t()
    if rank == 0:
        call(library.create_unique_id, ctypes.addressof(unique_id))
    shared_id, *_ = all_gather(group.transport, unique_id.raw)
    call(library.join, shared_id, rank, ranks, os.fsencode(bench.plan.origin), ctypes.addressof(joined))
    addresses = [bench.address(rank, buffer) for buffer in USER_BUFFERS]
    enqueue = partial(call, library.execute, joined.value, *addresses, *map(bench.layout.buffer_bytes, USER_BUFFERS))
    # The first call sets up. It is captured and dropped, so that no kernel waits while a peer still allocates.
    group.stream.begin_capture()
    enqueue(group.stream.ptr)
    group.stream.end_capture()
    yield "MSCCL++", enqueue
    barrier(group.transport)
    with _leaving:
        call(library.leave, joined.value)
