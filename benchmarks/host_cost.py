"""The host's time for a repeated Communicator call, with two processes. It needs PyTorch.

python -m benchmarks.host_cost
"""

import multiprocessing
import os
import statistics
import time
from functools import partial

import orch

RANKS = 2
CALLS = 40  # few enough that the stream's queue never fills, even where processes take turns on one GPU


def worker(rank: int, unique_id: bytes) -> None:
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # lets the two share a GPU
    import cupy
    import torch

    device = rank % torch.cuda.device_count()
    torch.cuda.set_device(device)
    direct = orch.new_plan("allreduce", RANKS, "direct")
    with orch.Communicator(rank, RANKS, unique_id, device=device) as comm:
        for library, dtype, plain in (
            ("CuPy", cupy.float16, cupy.ones(2048, cupy.float16)),
            ("PyTorch", torch.float16, torch.ones(2048, dtype=torch.float16, device="cuda")),
        ):
            calls = {
                "allreduce": partial(comm.allreduce, plain),
                "signals, on memory from empty": partial(comm.execute, direct, comm.empty(2048, dtype)),
                "signals, with two copies": partial(comm.execute, direct, plain),
            }
            for name, call in calls.items():
                times = []
                for _ in range(CALLS + 1):
                    started = time.perf_counter()
                    call()
                    times.append(time.perf_counter() - started)
                torch.cuda.synchronize()
                if rank == 0:
                    print(f"{library:<8}{name:<36}{statistics.median(times[1:]) * 1e6:5.1f} us, median of {CALLS}")


def main() -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with multiprocessing.get_context("spawn").Pool(RANKS) as pool:
        pool.map(partial(worker, unique_id=orch.unique_id()), range(RANKS), chunksize=1)


if __name__ == "__main__":
    main()
