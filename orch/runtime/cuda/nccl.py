"""NCCL among a group's agents: the exchanges between islands, and NCCL's own collectives."""

import copy
import ctypes
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from orch.dtypes import DataType
from orch.errors import FaultError, OrchError, ResourceError
from orch.extras import install_advice, this_machine
from orch.plans.collectives import COLLECTIVES

Enqueue = Callable[[int], None]  # puts work on the stream with this handle
_REDUCTIONS = {"sum": 0, "max": 2, "min": 3, "avg": 4}  # ncclRedOp_t. CuPy has no name for the last.
_LOST_PEER = (2, 6)  # ncclSystemError and ncclRemoteError


class Parcel(NamedTuple):
    sent: bool
    peer: int
    address: int
    length: int


class OwnCall(NamedTuple):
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
        raise ResourceError(f"NCCL is missing on {socket.gethostname()}. {install_advice(this_machine())}.") from error
    return nccl


def nccl_environment() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")}


def _last_warning() -> str:
    """NCCL keeps it whatever NCCL_DEBUG is. CuPy has loaded the library, and has no wrapper for this."""
    last_error = ctypes.CDLL("libnccl.so.2").ncclGetLastError
    last_error.restype = ctypes.c_char_p
    return str((last_error(None) or b"").decode(errors="replace").strip())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except nccl_library().NcclError as error:
        quoted = f' It warned: "{warning}".' if (warning := _last_warning()) else ""
        raise (FaultError if error.status in _LOST_PEER else ResourceError)(
            f"NCCL failed on {socket.gethostname()} with {str(error).partition(':')[0]}.{quoted} Check that the nodes "
            "reach each other (NCCL_SOCKET_IFNAME), and that processes which share a GPU differ in NCCL_HOSTID."
        ) from error


def new_unique_id() -> bytes:
    with _explained():
        return bytes(nccl_library().get_unique_id())


class Nccl:
    def __init__(self, size: int, unique_id: bytes, rank: int, making: Callable[..., Any] | None = None) -> None:
        """Blocks until every rank has called it. `making` stands in for CuPy's class of communicators."""
        self._library, self._size, self._rank = nccl_library(), size, rank
        self._peers: Sequence[int] = range(size)
        self.failure: OrchError | None = None
        self._asking = threading.Lock()  # an aborted communicator must not be asked anything
        with _explained():
            self._communicator = (making or self._library.NcclCommunicator)(size, unique_id, rank)

    def among(self, agents: Sequence[int]) -> "Nccl":
        """Only for exchanges among these, whose parcels number them from 0."""
        part = copy.copy(self)
        part._peers = agents
        return part

    def raise_if_failed(self) -> None:
        """After a failure of the network, NCCL's operations never complete. Only this tells."""
        with self._asking, self._in_use():
            self._communicator.check_async_error()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """The first failure is the cause of all the later ones."""
        if not self.failure:
            try:
                with _explained():
                    yield
                return
            except OrchError as error:
                self.failure = self.failure or error
        raise type(self.failure)(str(self.failure))

    def exchange(self, parcels: Iterable[Parcel]) -> Enqueue:
        """One NCCL group. Both ends must list the parcels between them in the same order."""
        library, send, receive = self._library, self._communicator.send, self._communicator.recv
        calls = [(send if sent else receive, address, length, peer) for sent, peer, address, length in parcels]

        def enqueue(stream: int) -> None:
            with self._in_use():
                library.groupStart()
                for call, address, length, peer in calls:
                    call(address, length, library.NCCL_UINT8, self._peers[peer], stream)
                library.groupEnd()

        return enqueue

    def collective(self, call: OwnCall) -> Enqueue:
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
            with self._in_use():
                function(call.send, call.recv, *arguments, stream)

        return enqueue

    def _parcels(self, call: OwnCall) -> Iterator[Parcel]:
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
        with self._in_use():
            self._communicator.allGather(send, recv, length, self._library.NCCL_UINT8, stream)

    def abort(self) -> None:
        """Blocks while a captured graph still holds NCCL work."""
        with self._asking:
            self.failure = self.failure or ResourceError("NCCL has been shut down. Create a new Communicator.")
        self._communicator.abort()
