"""Logs of nccl-tests: made-up ones, and the real ones that ORCH_NCCL_TESTS_SAMPLES names."""

import os
from pathlib import Path

import pytest

SAMPLES = Path(os.environ.get("ORCH_NCCL_TESTS_SAMPLES", "ORCH_NCCL_TESTS_SAMPLES is not set"))
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="set ORCH_NCCL_TESTS_SAMPLES to real logs")
SIZES = [1 << power for power in range(20, 26)]


def pair_log(hosts, width=1, speed=1.0, from_size=0, program="alltoall", sizes=SIZES):
    """`speed` applies from `from_size` up. With a speed of 0, the test dies before its first row."""
    ranks = [host for host in hosts for _ in range(width)]
    lines = [f"# Collective test starting: {program}_perf", "# Using devices"]
    lines += (
        f"#  Rank {r} Group 0 Pid 7 on {host} device {r % width} [0x{r:02x}] Some GPU" for r, host in enumerate(ranks)
    )
    lines += "# out-of-place", "# size count type redop root time algbw busbw #wrong"
    for size in sizes if speed else ():
        time = (20 + size / 40_000) / (speed if size >= from_size else 1)
        algbw, count = size / time / 1000, size // 4 // (len(ranks) if program == "alltoall" else 1)
        busbw = algbw * (1 - 1 / len(ranks) if program == "alltoall" else 1)
        lines.append(f"{size} {count} float none -1 {time:.2f} {algbw:.2f} {busbw:.2f} 0")
    return "\n".join(lines + ["# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1"] * bool(speed)) + "\n"
