"""PyTorch's own back end, in the same processes, gives the expected results."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import orch.torch
from tests.pytorch.collectives import NOT_IN_GLOO, ON_FALLBACK, ON_ORCH, Maker
from tests.support.ranks import ON_CPU, counted, on_ranks, start
from tests.support.samples import EXAMPLES
from tests.support.torchrun import torchrun

ALWAYS = {"ORCH_TORCH_ALWAYS": "1"}


def reference_for(device):
    return "nccl" if device.type == "cuda" else "gloo"


def every_collective(rank):
    device = start(bound=torch.cuda.is_available())
    on_gpu, everyone = device.type == "cuda", list(range(dist.get_world_size()))
    cases = [(torch.float32, 1001, False, False), (torch.float32, 1001, True, True), (torch.float32, 0, False, True)]
    cases += [(torch.int64, 3, False, True), (torch.float32, 300_000, False, True)]
    for ranks, tried in ((everyone, cases), (everyone[-2:], cases[1:2])):
        ours, theirs = (dist.new_group(ranks, backend=backend) for backend in ("orch", reference_for(device)))
        for dtype, length, has_gaps, is_async in tried if rank in ranks else ():
            for collective in (each for each in ON_ORCH + ON_FALLBACK if on_gpu or each not in NOT_IN_GLOO):
                case = collective.__name__, dtype, length, has_gaps, ranks
                make = Maker(ours, device, dtype, length, has_gaps and collective.__name__ != "ring")
                expected = collective(Maker(theirs, device, dtype, length, False), {"group": theirs})
                actual, on_orch, on_fallback = counted(lambda: collective(make, {"group": ours, "async_op": is_async}))  # noqa: B023
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=str(case))
                if length and dtype == torch.float32:
                    wanted = on_gpu and collective in ON_ORCH
                    assert (bool(on_orch), bool(on_fallback)) == (wanted, not wanted), case
    dist.all_gather_object(gathered := [None] * len(everyone), rank)
    assert gathered == everyone
    mesh = init_device_mesh(device.type, (len(everyone) // 2, 2), mesh_dim_names=("outer", "inner"))
    total, on_orch, _ = counted(lambda: all_reduce(torch.ones(5, device=device), "sum", mesh["inner"]).tolist())
    assert (total, on_orch) == ([2] * 5, on_gpu)
    (result,) = dist.all_reduce(torch.ones(5, device=device), async_op=True).get_future().wait()
    assert result.tolist() == [len(everyone)] * 5
    dist.group.WORLD.allreduce(short := torch.full([5], rank, device=device), dist.ReduceOp.MAX).wait()
    assert short.tolist() == everyone[-1:] * 5
    dist.destroy_process_group()


def trained(device, group, dtype, sharded):
    """Returns the losses of 20 steps, and the parameters."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(50, 64), *layers, nn.Linear(64, 50)).to(device)
    if sharded:
        mesh = DeviceMesh.from_group(group, device.type)
        for part in (*layers, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        if group is dist.group.WORLD:
            orch.torch.lend_buffers(model)
    else:
        model = nn.parallel.DistributedDataParallel(model.to(dtype), process_group=group)
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
    tokens = torch.randint(50, (8, 16), generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    for _ in range(20):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    whole = (each.full_tensor() if sharded else each for each in model.parameters())
    return torch.tensor(losses), torch.cat([each.detach().flatten().float() for each in whole])


def training(rank):
    device = start()
    on_gpu, theirs = device.type == "cuda", dist.new_group(backend=reference_for(device))
    for sharded in (False, True) if on_gpu else [False]:
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2)):
            (losses, parameters), on_orch, _ = counted(lambda: trained(device, dist.group.WORLD, dtype, sharded))  # noqa: B023
            torch.testing.assert_close(losses, trained(device, theirs, dtype, sharded)[0], rtol=tolerance, atol=0)
            dist.broadcast(first := parameters.clone(), 0, theirs)
            assert torch.equal(first, parameters) and losses[-1] < 0.8 * losses[0]
            assert on_orch >= 20 * on_gpu
    fell_back = {row["collective"] for row in orch.torch.calls()["why"] if row["on"] == "fallback" and row["calls"] > 9}
    assert not (on_gpu and fell_back), orch.torch.calls()
    dist.destroy_process_group()


@pytest.mark.parametrize("program", [every_collective, training])
def test_cpu_tensors_get_gloos_results(program):
    on_ranks(2, program, **ON_CPU)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "program"), [(2, every_collective), (4, every_collective), (2, training), (4, training)]
)
def test_gpu_tensors_get_nccls_results(ranks, program):
    on_ranks(ranks, program, **ALWAYS)


@pytest.mark.gpu
def test_the_decoding_example_agrees_with_nccl_in_a_graph_and_compiled():
    assert torchrun(2, EXAMPLES / "torch_decoding.py").count("match NCCL") == 2
