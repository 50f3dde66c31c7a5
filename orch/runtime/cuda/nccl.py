"""NCCL among a group's agents: the exchanges between islands, and NCCL's own collectives."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cupy.cuda import runtime

from orch.dtypes import DataType
from orch.errors import FaultError, ResourceError
from orch.plans.collectives import COLLECTIVES

Enqueue = Callable[[int], None]  # puts work on the stream with this handle
_REDUCTIONS = {"sum": 0, "max": 2, "min": 3, "avg": 4}  # ncclRedOp_t. CuPy has no name for the last.
_LOST_PEER = (2, 6)  # ncclSystemError and ncclRemoteError


class Parcel(NamedTuple):
    sent: bool
    peer: int
    address: int
    length: int


class Call(NamedTuple):
    """One of NCCL's own collectives, on this rank's buffers."""

    collective: str
    root: int
    reduction: str
    dtype: DataType
    part_bytes: int
    send: int
    recv: int


def nccl_library() -> Any:
    try:
        from cupy.cuda import nccl

        nccl.get_version()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise ResourceError(
            f"NCCL is missing on {socket.gethostname()}. In orch's source folder, run "
            f'pip install ".[cuda{runtime.runtimeGetVersion() // 1000}]".'
        ) from error
    return nccl


def nccl_environment() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")}


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except nccl_library().NcclError as error:
        raise (FaultError if error.status in _LOST_PEER else ResourceError)(
            f"NCCL failed on {socket.gethostname()}: {error}. NCCL_DEBUG=WARN makes it say why. Check that the nodes "
            "reach each other (NCCL_SOCKET_IFNAME), and that processes which share a GPU differ in NCCL_HOSTID."
        ) from error


def new_unique_id() -> bytes:
    with _explained():
        return bytes(nccl_library().get_unique_id())


class Nccl:
    def __init__(self, size: int, unique_id: bytes, rank: int) -> None:
        """Blocks until every rank has called it."""
        self._library, self._size, self._rank = nccl_library(), size, rank
        with _explained():
            self._communicator = self._library.NcclCommunicator(size, unique_id, rank)

    def exchange(self, parcels: Iterable[Parcel]) -> Enqueue:
        """One NCCL group. Both ends must list the parcels between them in the same order."""
        library, send, receive = self._library, self._communicator.send, self._communicator.recv
        calls = [(send if sent else receive, address, length, peer) for sent, peer, address, length in parcels]

        def enqueue(stream: int) -> None:
            with _explained():
                library.groupStart()
                for call, address, length, peer in calls:
                    call(address, length, library.NCCL_UINT8, peer, stream)
                library.groupEnd()

        return enqueue

    def collective(self, call: Call) -> Enqueue:
        """With one rank on each agent. Where NCCL has no call, it sends and receives as nccl-tests does."""
        functions = {
            "allreduce": self._communicator.allReduce,
            "allgather": self._communicator.allGather,
            "reducescatter": self._communicator.reduceScatter,
            "broadcast": self._communicator.broadcast,
            "reduce": self._communicator.reduce,
        }
        if call.collective not in functions:
            return self.exchange(self._parcels(call))
        collective, function = COLLECTIVES[call.collective], functions[call.collective]
        arguments = [call.part_bytes // call.dtype.size, getattr(self._library, f"NCCL_{call.dtype.name.upper()}")]
        arguments += [_REDUCTIONS[call.reduction]] if collective.reduces else []
        arguments += [call.root] if collective.is_rooted else []

        def enqueue(stream: int) -> None:
            with _explained():
                function(call.send, call.recv, *arguments, stream)

        return enqueue

    def _parcels(self, call: Call) -> Iterator[Parcel]:
        collective, part, size, rank = COLLECTIVES[call.collective], call.part_bytes, self._size, self._rank
        if collective.name == "sendrecv":
            yield Parcel(True, (rank + 1) % size, call.send, part)
            yield Parcel(False, (rank - 1) % size, call.recv, part)
            return
        senders, receivers = collective.senders(size, call.root), collective.receivers(size, call.root)
        for peer in range(size):
            if rank in senders and peer in receivers:
                yield Parcel(True, peer, call.send + peer * part * collective.input_per_rank, part)
            if peer in senders and rank in receivers:
                yield Parcel(False, peer, call.recv + peer * part * collective.output_per_rank, part)

    def all_gather(self, send: int, recv: int, length: int, stream: int) -> None:
        with _explained():
            self._communicator.allGather(send, recv, length, self._library.NCCL_UINT8, stream)

    def abort(self) -> None:
        """Blocks while a captured graph still holds NCCL work."""
        self._communicator.abort()
