"""Allreduces PyTorch tensors from two processes through orch.Communicator, and compares with a plain sum.

Run it as: python examples/torch_allreduce.py
"""

import os

import torch
import torch.multiprocessing

import orch

RANKS = 2
ELEMENTS = 1_000_003


def tensor_of(rank: int) -> torch.Tensor:
    return torch.randn(ELEMENTS, generator=torch.Generator().manual_seed(rank)).cuda()


def worker(rank: int, unique_id: bytes) -> None:
    if torch.cuda.device_count() < RANKS:
        # NCCL accepts two processes on one GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    expected = sum(tensor_of(peer) for peer in range(RANKS))

    with orch.Communicator(rank, RANKS, unique_id) as comm:
        tensor = tensor_of(rank)
        comm.allreduce(tensor)  # a built-in plan, in place
        torch.testing.assert_close(tensor, expected)

        send, recv = comm.empty((2, ELEMENTS), torch.float32)  # peers can reach these, so nothing is copied
        comm.allreduce(send.copy_(tensor_of(rank)), recv)
        torch.testing.assert_close(recv, expected)

        plan = orch.new_plan("allreduce", RANKS, "twoshot")  # or orch.load("plan.json")
        result = comm.execute(plan, tensor_of(rank), torch.empty_like(tensor), stream=torch.cuda.current_stream())
        torch.testing.assert_close(result, expected)
    print(f"rank {rank}: the allreduce matches a plain sum")


if __name__ == "__main__":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # both processes are on this machine
    torch.multiprocessing.spawn(worker, args=(orch.unique_id(),), nprocs=RANKS)
