"""What one command of orch's costs, in a process of its own."""

import os
import subprocess
import time
from typing import NamedTuple

from tests.support.commands import command


class ProcessCost(NamedTuple):
    seconds: float
    peak_bytes: int
    printed: bytes


def cost_of_command(*arguments: object, status: int = 0) -> ProcessCost:
    started = time.perf_counter()
    with subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ending)
    if process.returncode != status:
        raise SystemExit(f"orch {' '.join(map(str, arguments))} failed")
    return ProcessCost(time.perf_counter() - started, usage.ru_maxrss * 1024, printed)
