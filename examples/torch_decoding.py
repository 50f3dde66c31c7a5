"""Tensor-parallel decoding that keeps NCCL, and takes only its allreduce from orch.

Run it as: torchrun --nproc-per-node 2 examples/torch_decoding.py
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

import orch

WIDTH, LAYERS, STEPS = 512, 2, 100
Step = Callable[[torch.Tensor], torch.Tensor]


def decoder(allreduce: Step) -> Step:
    """Each rank holds its own slice of every layer's hidden units."""
    random = torch.Generator().manual_seed(dist.get_rank())
    weights = (torch.randn(LAYERS, 2, WIDTH, WIDTH, generator=random) / WIDTH).cuda()

    def step(state: torch.Tensor) -> torch.Tensor:
        for up, down in weights:
            state = torch.nn.functional.rms_norm(state + allreduce((state @ up).relu() @ down), [WIDTH])
        return state

    return step


def decoded(step: Step, from_graph: bool = False) -> torch.Tensor:
    state = torch.ones(4, WIDTH, device="cuda")
    step(state)  # the first call sets everything up
    if from_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            state.copy_(step(state))
    for _ in range(STEPS):
        graph.replay() if from_graph else state.copy_(step(state))
    torch.cuda.synchronize()
    return state


def through_nccl(tensor: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(tensor)
    return tensor


def main() -> None:
    rank = int(os.environ["LOCAL_RANK"])
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL accepts two processes on one GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    with orch.Communicator.from_process_group() as comm:
        expected, step = decoded(decoder(through_nccl)), decoder(comm.allreduce)
        for result in (decoded(step, from_graph=True), decoded(torch.compile(step, fullgraph=True))):
            torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
    print(f"rank {rank}: {STEPS} steps from a graph, and compiled, match NCCL")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
