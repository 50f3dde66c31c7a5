"""What each rank runs under torchrun. PyTorch's own back end, in the same processes, gives the expected results."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import orch
import orch.torch
from tests.pytorch.collectives import NOT_IN_GLOO, ON_FALLBACK, ON_ORCH, Maker
from tests.support.torchrun import choose_device

DEVICE = choose_device()
ON_GPU = DEVICE.type == "cuda"
REFERENCE = "nccl" if ON_GPU else "gloo"


def start(seconds=120):
    dist.init_process_group("orch", timeout=timedelta(seconds=seconds), device_id=DEVICE if ON_GPU else None)


def counted(work):
    """Its result, and how many of its calls ran on orch and on the fall-back."""
    before, result, after = orch.torch.calls(), work(), orch.torch.calls()
    return result, after["orch"] - before["orch"], after["fallback"] - before["fallback"]


def every_collective():
    start()
    everyone = list(range(dist.get_world_size()))
    cases = [(torch.float32, 1001, False, False), (torch.float32, 1001, True, True), (torch.float32, 0, False, True)]
    cases += [(torch.int64, 3, False, True), (torch.float32, 300_000, False, True)]
    for ranks, tried in ((everyone, cases), (everyone[-2:], cases[1:2])):
        ours, theirs = (dist.new_group(ranks, backend=backend) for backend in ("orch", REFERENCE))
        for dtype, length, has_gaps, is_async in tried if dist.get_rank() in ranks else ():
            for collective in (each for each in ON_ORCH + ON_FALLBACK if ON_GPU or each not in NOT_IN_GLOO):
                case = collective.__name__, dtype, length, has_gaps, ranks
                make = Maker(ours, DEVICE, dtype, length, has_gaps and collective.__name__ != "ring")
                expected = collective(Maker(theirs, DEVICE, dtype, length, False), {"group": theirs})
                actual, on_orch, on_fallback = counted(lambda: collective(make, {"group": ours, "async_op": is_async}))  # noqa: B023
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=str(case))
                if length and dtype == torch.float32:
                    wanted = ON_GPU and collective in ON_ORCH
                    assert (bool(on_orch), bool(on_fallback)) == (wanted, not wanted), case
    mesh = init_device_mesh(DEVICE.type, (len(everyone) // 2, 2), mesh_dim_names=("outer", "inner"))
    total, on_orch, _ = counted(lambda: all_reduce(torch.ones(5, device=DEVICE), "sum", mesh["inner"]).tolist())
    assert (total, on_orch) == ([2] * 5, ON_GPU)
    (result,) = dist.all_reduce(torch.ones(5, device=DEVICE), async_op=True).get_future().wait()
    assert result.tolist() == [len(everyone)] * 5


def trained(group, dtype, sharded):
    """The losses of 20 steps, and the parameters."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(50, 64), *layers, nn.Linear(64, 50)).to(DEVICE)
    if sharded:
        mesh = DeviceMesh.from_group(group, DEVICE.type)
        for part in (*layers, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        if group is dist.group.WORLD:
            orch.torch.lend_buffers(model)
    else:
        model = nn.parallel.DistributedDataParallel(model.to(dtype), process_group=group)
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
    tokens = torch.randint(50, (8, 16), generator=torch.Generator().manual_seed(dist.get_rank())).to(DEVICE)
    for _ in range(20):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    whole = (each.full_tensor() if sharded else each for each in model.parameters())
    return torch.tensor(losses), torch.cat([each.detach().flatten().float() for each in whole])


def training():
    start()
    theirs = dist.new_group(backend=REFERENCE)
    for sharded in (False, True) if ON_GPU else [False]:
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2)):
            (losses, parameters), on_orch, _ = counted(lambda: trained(dist.group.WORLD, dtype, sharded))  # noqa: B023
            torch.testing.assert_close(losses, trained(theirs, dtype, sharded)[0], rtol=tolerance, atol=0)
            dist.broadcast(first := parameters.clone(), 0, theirs)
            assert torch.equal(first, parameters) and losses[-1] < 0.8 * losses[0]
            assert on_orch >= 20 * ON_GPU
    fell_back = {row["collective"] for row in orch.torch.calls()["why"] if row["on"] == "fallback" and row["calls"] > 9}
    assert not (ON_GPU and fell_back), orch.torch.calls()


def choices():
    """With a tuning of the allgather alone."""
    start()
    small, large, reachable = (
        *(torch.ones(n, device=DEVICE) for n in (100, 1 << 20)),
        orch.torch.empty(1 << 20, torch.float32),
    )
    ran = [counted(lambda: dist.all_reduce(tensor.fill_(1)))[1] for tensor in (small, large, reachable)]  # noqa: B023
    assert ran == [1, 0, 1] and all((tensor == 2).all() for tensor in (small, large, reachable))
    assert counted(lambda: dist.all_gather_into_tensor(large.new_empty(2 << 20), large))[1] == 1
    assert {"it was tuned", "it would need copies, and was not tuned"} < {
        row["why"] for row in orch.torch.calls()["why"]
    }

    layers = [nn.Linear(1024, 1024, device=DEVICE) for _ in range(4)]
    for part in (*layers, model := nn.Sequential(*layers)):
        fully_shard(part)
    orch.torch.lend_buffers(model)
    allocations = []
    for _ in range(4):
        assert counted(lambda: model(torch.ones(4, 1024, device=DEVICE)).sum().backward())[2] == 0
        allocations.append(len(dist.group.WORLD.runner.comm._calls.reachable._in_order))
    assert allocations[-1] == allocations[-2]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        dist.all_reduce(small)
        dist.all_reduce(reachable, async_op=True).wait()
    for _ in range(3):
        graph.replay()
    dist.all_reduce(small)
    assert (small[0].item(), reachable[0].item()) == (32, 16)
    compiled = torch.compile(
        lambda x: all_reduce(x * 2, "sum", dist.group.WORLD) + 1, fullgraph=True, backend="aot_eager"
    )
    assert compiled(small)[0].item() == 129


def different_tunings():
    os.environ["ORCH_TUNING"] = os.environ["ORCH_TUNING"] * (os.environ["RANK"] == "1")
    with pytest.raises(orch.OrchError, match="ORCH_TUNING differs between rank 0 and rank 1"):
        start()


def faults():
    """First the ranks make different calls, and then one of them is gone."""
    start()
    tensor, groups = torch.ones(100, device=DEVICE), [dist.new_group(timeout=timedelta(seconds=15)) for _ in range(3)]
    for group in groups:
        dist.all_reduce(tensor, group=group)
        dist.broadcast(tensor, 0, group)
    with pytest.raises(orch.OrchError, match="Every rank must make the same call"):
        dist.all_reduce(tensor[: 10 + dist.get_rank()], group=groups[0])
    for group, other_call in (
        (groups[1], lambda: dist.broadcast(tensor, 0, groups[1])),
        (groups[2], lambda: os._exit(0)),
    ):
        started = time.monotonic()
        with pytest.raises(orch.OrchError, match="after 15 s"):
            other_call() if dist.get_rank() else dist.all_reduce(tensor, group=group)
            torch.cuda.synchronize()
            dist.all_reduce(tensor, group=group)
        assert time.monotonic() - started < 20
    print("done", flush=True)
    os._exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
    print("done", flush=True)
