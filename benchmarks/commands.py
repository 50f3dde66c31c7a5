"""Whole commands by the wall clock, from an empty home and a cold kernel cache, and the GPU memory of a run.

python -m benchmarks.commands [--tune]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from orch.runtime.nvml import visible_gpu_count
from tests.support.commands import cli_process, command

PLAN = Path(__file__).parents[1] / "examples" / "allreduce_direct_n16.json"
MIB = 1 << 20


def timed(*arguments: str) -> tuple[float, str]:
    started = time.perf_counter()
    output = cli_process(*arguments).stdout
    return time.perf_counter() - started, output


def peak_gpu_bytes(*arguments: str) -> int:
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    peak = idle = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    with subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"orch {' '.join(arguments)} failed")
    return peak - idle


def memory() -> None:
    context = peak_gpu_bytes("submit", str(PLAN), "--size", "4K")
    peak = peak_gpu_bytes("submit", str(PLAN), "--size", "256M")
    buffers = 16 * 256 * MIB
    print(
        f"GPU memory at 256M: {peak / MIB:.0f} MiB, of which {context / MIB:.0f} are there at 4K too (the context). "
        f"The rest is {(peak - context) / buffers:.3f} times the plan's {buffers // MIB} MiB of buffers."
    )


def tuning() -> None:
    sizes = ("--size", "4K", "--size", "1M", "--size", "256M")
    winners = []
    for search in ("cold", "second"):
        with TemporaryDirectory() as folder:
            db = ("--db", f"{folder}/orch.db")
            seconds, trials = timed("tune", "allreduce", "--gpus", "8", *sizes, "--json", *db)
            print(f"orch tune allreduce --gpus 8, {search}: {seconds:.1f} s, {len(trials.splitlines())} trials")
            winners.append([json.loads(line) for line in timed("best", "allreduce", "--json", *db)[1].splitlines()])
    for first, second in zip(*winners, strict=True):
        both = ", then ".join(f"{each['candidate']} at {each['time_us']:.2f} us" for each in (first, second))
        print(f"  {first['size_bytes']} bytes: {both} ({second['time_us'] / first['time_us'] - 1:+.1%})")


def main() -> None:
    with TemporaryDirectory() as home:
        os.environ["ORCH_HOME"] = home
        if "--tune" in sys.argv:
            tuning()
            return
        seconds, run = timed("submit", str(PLAN), "--gpus", "16", "--size", "1M", "--json")
        print(f"orch submit, 16 ranks at 1M, back end {json.loads(run)['backend']}, with Ray's start: {seconds:.1f} s")
        for name in ("--help", "runs"):
            print(f"orch {name}: {statistics.median(timed(name)[0] for _ in range(5)):.2f} s, median of 5")
        if visible_gpu_count():
            memory()


if __name__ == "__main__":
    main()
