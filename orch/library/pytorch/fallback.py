"""PyTorch's own back ends, which take every call that orch does not."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

_KINDS = dist.ProcessGroup.BackendType


def own_backends(store: Any, rank: int, size: int, timeout: timedelta) -> dict[str, tuple[Any, Any]]:
    """By device, with their kinds. NCCL starts at its first call."""
    backends = {"cpu": (_KINDS.GLOO, dist.ProcessGroupGloo(dist.PrefixStore("gloo/", store), rank, size, timeout))}
    if dist.is_nccl_available() and torch.cuda.is_available():
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        backends["cuda"] = _KINDS.NCCL, dist.ProcessGroupNCCL(dist.PrefixStore("nccl/", store), rank, size, options)
    return backends


def register_backends(group: Any, backends: dict[str, tuple[Any, Any]]) -> None:
    """A group then passes them whatever it does not do itself, in any release."""
    for device, (kind, backend) in backends.items():
        group._register_backend(torch.device(device), kind, backend)
        group._set_default_backend(kind)


def on_contiguous_copies(method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """NCCL refuses tensors with gaps, and Gloo gets some of them wrong."""
    copies = tree_map_only(torch.Tensor, lambda tensor: tensor.contiguous() if has_gaps(tensor) else tensor, arguments)
    work = method(*copies, **keywords)
    if work is not None:
        work.wait()
    for own, copy in zip(tree_leaves(arguments[0]), tree_leaves(copies[0]), strict=True):
        if own is not copy:
            own.detach().copy_(copy)
    return work


def has_gaps(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(has_gaps, argument))
    return isinstance(argument, torch.Tensor) and argument.layout is torch.strided and not argument.is_contiguous()


def batch_in_one_group(subclass: type) -> None:
    """Older releases batch sends and receives only for a plain ProcessGroup. One by one, a ring of them would hang."""
    plain = dist.batch_isend_irecv
    if "type" not in plain.__code__.co_names:
        return

    @functools.wraps(plain)
    def batch_isend_irecv(p2p_op_list: list[Any]) -> Any:
        first = p2p_op_list[0] if p2p_op_list else None
        group = getattr(first, "group", None) or dist.group.WORLD
        if not (isinstance(first, dist.P2POp) and isinstance(group, subclass) and first.tensor.is_cuda):
            return plain(p2p_op_list)
        with dist._coalescing_manager(group, first.tensor.device, async_ops=True) as batch:
            plain(p2p_op_list)
        return batch.works

    dist.batch_isend_irecv = dist.distributed_c10d.batch_isend_irecv = batch_isend_irecv
