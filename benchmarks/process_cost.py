"""Keeps a command or a function in a process of its own, so that its cost is its own."""

import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, TypeVar

from tests.support.commands import command

T = TypeVar("T")


class ProcessCost(NamedTuple):
    seconds: float
    peak_bytes: int
    printed: bytes


def in_another_process(function: Callable[..., T], *arguments: object) -> T:
    """For whatever takes much memory, since a child's peak starts at its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def cost_of_command(*arguments: object, status: int = 0) -> ProcessCost:
    started = time.perf_counter()
    with subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ending)
    if process.returncode != status:
        raise SystemExit(f"orch {' '.join(map(str, arguments))} failed")
    return ProcessCost(time.perf_counter() - started, usage.ru_maxrss * 1024, printed)
