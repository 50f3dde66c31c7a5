"""The host's time for a repeated `dist.all_reduce` of 4K, on orch's back end and on NCCL's, taking turns.

torchrun --nproc-per-node 2 -m benchmarks.torch_host_cost
"""

import statistics
import time

import torch
import torch.distributed as dist

import orch.torch
from tests.support.torchrun import choose_device

CALLS = 30  # few enough that the stream's queue never fills, even where processes take turns on one GPU
TURNS = 4


def main() -> None:
    tensor = torch.zeros(2048, dtype=torch.float16, device=choose_device())
    dist.init_process_group("orch")
    groups = {"orch": dist.group.WORLD, "nccl": dist.new_group(backend="nccl")}
    for is_async in (False, True):
        times: dict[str, list[float]] = {name: [] for name in groups}
        for name, group in list(groups.items()) * TURNS:
            for _ in range(CALLS):
                started = time.perf_counter()
                if work := dist.all_reduce(tensor, group=group, async_op=is_async):
                    work.wait()
                times[name].append(time.perf_counter() - started)
            torch.cuda.synchronize()
        ours, theirs = (statistics.median(times[name]) * 1e6 for name in groups)
        if not dist.get_rank():
            print(f"async_op={is_async}: orch {ours:.1f} us, NCCL {theirs:.1f} us, {ours / theirs:.2f} times")
    if orch.torch.calls()["fallback"]:
        raise SystemExit(f"Some calls did not run on orch: {orch.torch.calls()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
