"""A group's calls are in one order, whether orch or NCCL runs them."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import orch
from tests.support.ranks import counted, on_ranks, start

pytestmark = pytest.mark.gpu


def waiting_only_for_the_last_call_covers_the_earlier_ones(rank, large, small):
    dist.all_reduce(large, async_op=True)
    dist.all_reduce(small, async_op=True).wait()
    return large[-8:].clone()


def a_call_reads_the_output_of_one_that_nobody_waited_for(rank, large, small):
    dist.all_reduce(large, async_op=True)
    dist.all_gather_into_tensor(small[:8], large[-4:], async_op=True).wait()
    return small[:8].clone()


def waiting_for_coalesced_calls_covers_them_all(rank, large, small):
    time.sleep(0.2 * rank)
    with dist._coalescing_manager(None, small.device, async_ops=True) as batch:
        dist.all_reduce(small[:32])
        dist.all_reduce(small[32:])
    batch.wait()
    return small.clone()


def a_new_thread_can_call(rank, large, small):
    (thread := threading.Thread(target=dist.all_reduce, args=[small])).start()
    thread.join()
    return small


def a_graph_replays_beside_an_async_call(rank, large, small):
    other, graph = torch.full_like(small, 100), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(other)
    time.sleep(0.1 * rank)
    work = dist.all_reduce(small, async_op=True)
    graph.replay()
    work.wait()
    return torch.cat([small, other / 100])


def a_tensor_that_is_dropped_is_not_reused_before_its_call(rank, large, small):
    time.sleep(0.1 * rank)
    dist.all_gather_into_tensor(small, torch.full([32], 2.0, device=small.device), async_op=True)
    reused = [torch.zeros(32, device=small.device) for _ in range(8)]
    dist.all_reduce(reused[0], async_op=True).wait()
    return small.clone()


HAZARDS = [
    waiting_only_for_the_last_call_covers_the_earlier_ones,
    a_call_reads_the_output_of_one_that_nobody_waited_for,
    waiting_for_coalesced_calls_covers_them_all,
    a_new_thread_can_call,
    a_graph_replays_beside_an_async_call,
    a_tensor_that_is_dropped_is_not_reused_before_its_call,
]


def every_hazard(rank):
    device, seen = start(), {}
    large, small = (torch.empty(length, device=device) for length in (8 << 20, 64))
    assert counted(lambda: (dist.all_reduce(large), dist.all_reduce(small)))[1:] == (1, 1)
    for hazard in HAZARDS * 2:
        large.fill_(1), small.fill_(1), dist.barrier()
        seen.setdefault(hazard.__name__, set()).update(hazard(rank, large, small).tolist())
    dist.destroy_process_group()
    return seen


@pytest.fixture(scope="module")
def values_seen():
    return on_ranks(2, every_hazard)


@pytest.mark.parametrize("hazard", [hazard.__name__ for hazard in HAZARDS])
def test_hazard(values_seen, hazard):
    assert [seen[hazard] for seen in values_seen] == [{2}, {2}]


def send_between_two_of_three(rank):
    device = start(seconds=30)
    sent, received = torch.ones(16, device=device), torch.zeros(16, device=device)
    assert counted(lambda: dist.all_reduce(sent))[1] == 1
    if rank < 2:
        batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    value = received[0].item()
    dist.monitored_barrier()
    return value


def test_some_ranks_batch_sends_without_the_others_after_a_collective():
    assert on_ranks(3, send_between_two_of_three) == [3, 3, 0]


def two_groups_on_two_streams(rank):
    """Each rank's GPU comes to a different group first."""
    device, streams = start("gloo"), [torch.cuda.Stream() for _ in range(2)]
    comms = [orch.Communicator.from_process_group(timeout=20) for _ in streams]
    tensors = [comm.empty(1 << 20, torch.float32) for comm in comms]
    matrix, direct = (
        torch.ones(4096, 4096, device=device, dtype=torch.bfloat16),
        orch.new_plan("allreduce", 2, "direct"),
    )
    products = [torch.empty_like(matrix) for _ in streams]
    wide = orch.Builder("allreduce", 2, inplace=True, chunks=2, lanes=100)
    for owner in range(2):
        wide.reduce([wide.input[each, owner] for each in range(2)], [wide.input[each, owner] for each in range(2)])
    wide = wide.plan()
    steps = [
        lambda j: (comms[j].allreduce(tensors[j]), torch.mm(matrix, matrix, out=products[j])),
        lambda j: [comms[j].execute(direct, tensors[j], threads=1024, split=16) for _ in range(2)],
        lambda j: [comms[j].execute(wide, tensors[j], threads=1024) for _ in range(2)],
    ]
    for step in steps:
        for turn in range(4):
            for j, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    tensors[j].fill_(1)
                    torch.cuda._sleep(100_000_000 if j == rank and turn else 1000)
                    step(j)
            torch.cuda.synchronize()
            assert {value for tensor in tensors for value in tensor.unique().tolist()} == {2 if step is steps[0] else 4}


def test_two_groups_with_wide_launches_do_not_deadlock():
    on_ranks(2, two_groups_on_two_streams)
