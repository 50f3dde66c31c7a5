"""Reads the methods of a ProcessGroup as calls of orch's collectives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

_REDUCTIONS = {ReduceOp.SUM: "sum", ReduceOp.AVG: "avg", ReduceOp.MIN: "min", ReduceOp.MAX: "max"}


class Call(NamedTuple):
    """A side is one tensor, one for each rank, or none away from the root."""

    collective: str
    sends: Sequence[Tensor]
    recvs: Sequence[Tensor]
    op: str | None = "sum"  # None if orch has no such reduction
    root: int = 0
    may_be_uneven: bool = False  # on another rank, which this one cannot tell from its own arguments


def _op(opts: Any) -> str | None:
    return "sum" if opts is None else _REDUCTIONS.get(opts.reduceOp.op)


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


def _only(lists: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    return lists[0] if lists else ()


def _each(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[tensor] for tensor in tensors]


def _allreduce(tensors: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("allreduce", tensors, tensors, _op(opts))]


def _allreduce_each(tensors: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("allreduce", one, one, _op(opts)) for one in _each(tensors)]


def _broadcast(tensors: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("broadcast", tensors, tensors, root=_root(opts))]


def _reduce(tensors: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("reduce", tensors, tensors, _op(opts), _root(opts))]


def _allgather(outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("allgather", inputs, _only(outputs))]


def _allgather_each(outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("allgather", *pair) for pair in zip(_each(inputs), _each(outputs), strict=True)]


def _allgather_single(output: Tensor, input: Tensor, opts: Any = None) -> list[Call]:
    return [Call("allgather", [input], [output])]


def _reducescatter(outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> list[Call]:
    return [Call("reducescatter", _only(inputs), outputs, _op(opts))]


def _reducescatter_each(outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("reducescatter", *pair, _op(opts)) for pair in zip(_each(inputs), _each(outputs), strict=True)]


def _reducescatter_single(output: Tensor, input: Tensor, opts: Any = None) -> list[Call]:
    return [Call("reducescatter", [input], [output], _op(opts))]


def _alltoall(outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("alltoall", inputs, outputs, may_be_uneven=True)]


def _alltoall_single(
    output: Tensor, input: Tensor, output_split_sizes: list[int], input_split_sizes: list[int], opts: Any = None
) -> list[Call]:
    return [] if output_split_sizes or input_split_sizes else [Call("alltoall", [input], [output])]


def _gather(outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> list[Call]:
    return [Call("gather", inputs, _only(outputs), root=_root(opts))]


def _scatter(outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> list[Call]:
    return [Call("scatter", _only(inputs), outputs, root=_root(opts))]


class Method(NamedTuple):
    collective: str
    read: Callable[..., list[Call]]  # no call if the splits are given
    takes_lists: bool = True


# Under every name that a release of PyTorch has had for it. A method's first argument is what it writes.
METHODS = {
    name: method
    for names, method in {
        "allreduce": Method("allreduce", _allreduce),
        "allreduce_coalesced": Method("allreduce", _allreduce_each),
        "broadcast": Method("broadcast", _broadcast),
        "reduce": Method("reduce", _reduce),
        "allgather": Method("allgather", _allgather),
        "allgather_into_tensor_coalesced all_gather_single_coalesced": Method("allgather", _allgather_each),
        "_allgather_base all_gather_single": Method("allgather", _allgather_single, False),
        "reduce_scatter": Method("reducescatter", _reducescatter),
        "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced": Method("reducescatter", _reducescatter_each),
        "_reduce_scatter_base reduce_scatter_single": Method("reducescatter", _reducescatter_single, False),
        "alltoall": Method("alltoall", _alltoall),
        "alltoall_base all_to_all_single": Method("alltoall", _alltoall_single, False),
        "gather": Method("gather", _gather),
        "scatter": Method("scatter", _scatter),
    }.items()
    for name in names.split()
}
