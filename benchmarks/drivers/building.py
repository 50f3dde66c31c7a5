"""Compiles a driver into a shared library, which is kept until a source changes."""

import ctypes
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from orch.home import orch_home

DRIVERS = Path(__file__).parent
Recipe = Callable[[Path], tuple[Sequence[Path], Sequence[str]]]  # from a build folder to the sources and the flags


def built(name: str, inputs: Iterable[Path], architecture: str, recipe: Recipe) -> Path:
    digest = hashlib.sha256(architecture.encode())
    for path in (DRIVERS / f"{name}.cu", *sorted(path for path in inputs if path.is_file())):
        digest.update(path.read_bytes())
    folder = orch_home() / "drivers" / f"{name}-{digest.hexdigest()[:16]}"
    library = folder / "driver.so"
    if not library.exists():
        print(f"Building the {name} driver in {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        sources, flags = recipe(folder)
        flags = ["-O3", "-DNDEBUG", f"-arch=sm_{architecture}", "-Xcompiler=-fPIC", *flags]
        objects = {folder / f"{number}.o": path for number, path in enumerate([DRIVERS / f"{name}.cu", *sources])}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(partial(_compile, flags), objects.values(), objects))
        _nvcc(*flags, "-shared", *objects, "-o", library)
    return library


def _compile(flags: Sequence[str], source: Path, target: Path) -> None:
    as_plain_cpp = [] if source.suffix == ".cu" else ["-U__NVCC__"]
    _nvcc(*flags, *as_plain_cpp, "-c", source, "-o", target)


def _nvcc(*arguments: str | Path) -> None:
    try:
        done = subprocess.run(["nvcc", *arguments], capture_output=True, text=True)
    except FileNotFoundError:
        sys.exit("nvcc is not on the PATH. Install the CUDA toolkit.")
    if done.returncode:
        sys.exit(f"nvcc could not build the driver:\n{done.stderr[:4000]}")


def call(function: Callable[..., int], *arguments: int | bytes) -> None:
    """Every argument of a driver's function is 64 bits wide."""
    if status := function(*(each if isinstance(each, bytes) else ctypes.c_size_t(each) for each in arguments)):
        raise RuntimeError(f"{function.__name__} failed with status {status}")
