"""Every collective of torch.distributed, as a function of a rank's tensor maker that returns what it produced."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp


def _finish(work):
    for each in work if isinstance(work, list) else [work]:
        if each is not None:
            each.wait()


def all_reduce(make, on, op=ReduceOp.SUM):
    _finish(dist.all_reduce(tensor := make(), op, **on))
    return [tensor]


def broadcast(make, on):
    _finish(dist.broadcast(tensor := make(), group_src=1, **on))
    return [tensor]


def reduce(make, on):
    _finish(dist.reduce(tensor := make(), group_dst=1, **on))
    return [tensor] * (make.rank == 1)


def all_gather(make, on):
    _finish(dist.all_gather(outputs := make.list(), make(), **on))
    return outputs


def all_gather_into_tensor(make, on):
    _finish(dist.all_gather_into_tensor(output := make(make.size), make(), **on))
    return [output]


def reduce_scatter(make, on):
    _finish(dist.reduce_scatter(output := make(), make.list(), **on))
    return [output]


def reduce_scatter_tensor(make, on):
    _finish(dist.reduce_scatter_tensor(output := make(), make(make.size), ReduceOp.MAX, **on))
    return [output]


def all_to_all(make, on):
    _finish(dist.all_to_all(outputs := make.list(), make.list(), **on))
    return outputs


def all_to_all_single(make, on):
    _finish(dist.all_to_all_single(output := make(make.size), make(make.size), **on))
    return [output]


def gather(make, on):
    outputs = make.list() if make.rank == 1 else None
    _finish(dist.gather(make(), outputs, group_dst=1, **on))
    return outputs or []


def scatter(make, on):
    _finish(dist.scatter(output := make(), make.list() if make.rank == 0 else None, group_src=0, **on))
    return [output]


def barrier(make, on):
    _finish(dist.barrier(**on))
    return []


def coalesced(make, on):
    tensors = [make(), make(2)]
    with dist._coalescing_manager(on["group"]):
        for tensor in tensors:
            dist.all_reduce(tensor, group=on["group"])
    return tensors


def product(make, on):
    return all_reduce(make, on, ReduceOp.PRODUCT)


def uneven_all_to_all_single(make, on):
    sent, received = (
        [make.length * (peer + 1) for peer in range(make.size)],
        [make.length * (make.rank + 1)] * make.size,
    )
    output, source = make(make.size * (make.rank + 1)), make(make.size * (make.size + 1) // 2)
    _finish(dist.all_to_all_single(output, source, received, sent, **on))
    return [output]


def all_to_all_uneven_on_one_rank(make, on):
    def parts():
        return [make(1 + (make.rank == peer == 1)) for peer in range(make.size)]

    _finish(dist.all_to_all(outputs := parts(), parts(), **on))
    return outputs


def ring(make, on):
    output, group = make(), on["group"]
    sending = dist.P2POp(dist.isend, make(), group=group, group_peer=(make.rank + 1) % make.size)
    receiving = dist.P2POp(dist.irecv, output, group=group, group_peer=(make.rank - 1) % make.size)
    _finish(dist.batch_isend_irecv([sending, receiving]))
    return [output]


ON_ORCH = [all_reduce, broadcast, reduce, all_gather, all_gather_into_tensor, reduce_scatter, reduce_scatter_tensor]
ON_ORCH += [all_to_all_single, gather, scatter, barrier, coalesced]
ON_FALLBACK = [product, all_to_all, uneven_all_to_all_single, all_to_all_uneven_on_one_rank, ring]
NOT_IN_GLOO = [all_to_all, all_to_all_uneven_on_one_rank, reduce_scatter]


class Maker:
    """Small whole numbers, which differ by rank and by call."""

    def __init__(self, group, device, dtype, length, has_gaps):
        self.rank, self.size, self.length = dist.get_rank(group), dist.get_world_size(group), length
        self._form, self._step = {"device": device, "dtype": dtype}, 1 + has_gaps
        self._random = torch.Generator().manual_seed(self.rank)

    def __call__(self, parts=1):
        values = torch.randint(-3, 4, (parts * self.length,), generator=self._random)
        return values.repeat_interleave(self._step).to(**self._form)[:: self._step]

    def list(self):
        return [self() for _ in range(self.size)]
