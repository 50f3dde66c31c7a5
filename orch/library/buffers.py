"""Checks the tensors that one rank gives to a collective."""

from typing import NamedTuple

from orch.dtypes import DataType, require_reducible
from orch.errors import UsageError
from orch.library.tensors import Tensor, output_elements
from orch.plans.collectives import Collective, require_root
from orch.plans.ir import USER_BUFFERS


class OwnBuffers(NamedTuple):
    """A side that this rank has no part in is None."""

    send: Tensor | None
    recv: Tensor | None
    dtype: DataType
    size: int

    def require_on(self, device: int) -> None:
        for role, tensor in (("send", self.send), ("recv", self.recv)):
            if tensor and tensor.nbytes and tensor.device != device:
                raise UsageError(f"`{role}` is on GPU {tensor.device}, and this rank uses GPU {device}. Move it there.")


def own_buffers(
    collective: Collective, rank: int, ranks: int, root: int, send: Tensor | None, recv: Tensor
) -> OwnBuffers:
    require_root(collective, ranks, root)
    inputs, outputs = (collective.parts(buffer, ranks) for buffer in USER_BUFFERS)
    if rank not in collective.senders(ranks, root):
        return OwnBuffers(None, recv, recv.dtype, recv.nbytes * inputs)
    if send is None:
        raise UsageError(f"`send` is None, and rank {rank} has a part to send in this {collective.name}. Give it one.")
    if collective.reduces:
        require_reducible(send.dtype.name, collective.name)
    if rank not in collective.receivers(ranks, root):
        return OwnBuffers(send, None, send.dtype, send.nbytes * outputs)
    if send.dtype != recv.dtype:
        raise UsageError(f"`send` is {send.dtype.name}, and `recv` is {recv.dtype.name}. Give both the same type.")
    sent, received = (tensor.nbytes // send.dtype.size for tensor in (send, recv))
    if received != (wanted := output_elements(collective, ranks, sent)):
        raise UsageError(
            f"{collective.name} of {sent} elements on {ranks} ranks gives {wanted}, and `recv` has "
            f"{received}. Give a `recv` of {wanted} elements."
        )
    return OwnBuffers(send, recv, send.dtype, max(send.nbytes, recv.nbytes))
