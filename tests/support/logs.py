"""Logs of nccl-tests: made-up ones, and the real ones that ORCH_NCCL_TESTS_SAMPLES names."""

import os
from pathlib import Path

import pytest

SAMPLES = Path(os.environ.get("ORCH_NCCL_TESTS_SAMPLES", "ORCH_NCCL_TESTS_SAMPLES is not set"))
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="set ORCH_NCCL_TESTS_SAMPLES to real logs")
SIZES = [1 << power for power in range(20, 26)]


def pair_log(hosts, width=1, speed=1.0, from_size=0, program="alltoall", sizes=SIZES, pid=7, gpus=None):
    """`speed` applies from `from_size` up. With a speed of 0, the test dies before its first row.

    `gpus` has the hosts that run with another number of GPUs than `width`. Logs that differ in `pid` are other runs.
    """
    ranks = [host for host in hosts for _ in range((gpus or {}).get(host, width))]
    lines = [f"# Collective test starting: {program}_perf", "# Using devices"]
    lines += (
        f"#  Rank {r} Group 0 Pid {pid} on {host} device {r % width} [0x{r:02x}] Some GPU"
        for r, host in enumerate(ranks)
    )
    lines += "# out-of-place", "# size count type redop root time algbw busbw #wrong"
    for size in sizes if speed else ():
        time = (20 + size / 40_000) / (speed if size >= from_size else 1)
        algbw, count = size / time / 1000, size // 4 // (len(ranks) if program == "alltoall" else 1)
        busbw = algbw * (1 - 1 / len(ranks) if program == "alltoall" else 1)
        lines.append(f"{size} {count} float none -1 {time:.2f} {algbw:.2f} {busbw:.2f} 0")
    return "\n".join(lines + ["# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1"] * bool(speed)) + "\n"


def full_log(program="all_reduce", named=True, banner="agg iters: 1 validation: 1 graph: 0", below="", per_iter=False):
    """A test on 4 GPUs of 2 hosts, in the columns of nccl-tests 2.19. Its times are 50, 200 and 3,000 us."""
    extra_header = "    i_min    i_max    i_p99    i_cv%" * per_iter
    lines = [f"# Collective test starting: {program}_perf"] * named
    lines.append(
        "# nThread 1 nGpus 1 minBytes 1048576 maxBytes 268435456 step: 16(factor) warmup iters: 1 iters: 20 " + banner
    )
    lines += [below] * bool(below) + ["#", "# Using devices"]
    lines += (
        f"#  Rank {r:2} Group  0 Pid {40 + r:6} on     gpu-{r // 2} device  {r % 2} [0000:18:00] H200" for r in range(4)
    )
    lines += ["#", f"#{'out-of-place':>75}{'in-place':>31}"]
    half = f"     time   algbw   busbw  #wrong{extra_header}"
    lines.append(f"#       size         count      type   redop    root{half}{half} ")
    for size, time in ((1 << 20, 50), (1 << 24, 200), (1 << 28, 3000)):
        # The size that is printed, the elements, the bytes in the bandwidth, and busbw over algbw.
        printed, count, timed, factor = {
            "all_reduce": (size, size // 4, size, 1.5),
            "hypercube": (size, size // 16, size * 3 // 4, 1),
            "alltoallv": (size * 5 // 8 - 48, size // 16, size, 0.75),  # rank 0 is not the busiest
        }[program]
        line = f"{printed:12}{count:14}     float{'sum' if program == 'all_reduce' else 'none':>8}      -1"
        for each in (time, time + 1):
            line += f"{each:9.2f}{timed / each / 1000:8.2f}{factor * timed / each / 1000:8.2f}       0"
            line += f"{each - 1:9.2f}{each + 1:9.2f}{each + 1:9.2f}     0.52" * per_iter
        lines.append(line)
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 60.1", ""])
