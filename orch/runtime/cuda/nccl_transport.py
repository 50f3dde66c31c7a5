"""Host messages over NCCL, for groups that have no Ray. Only set-up sends any."""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from orch.errors import ResourceError
from orch.runtime.cuda.launching import relaxed_capture
from orch.runtime.cuda.memory import download, upload
from orch.runtime.cuda.streams import WatchedStream
from orch.runtime.cuda.watchdog import WatchedNccl

T = TypeVar("T")
_MESSAGE_BYTES = 4096


def within(seconds: float, work: Callable[[], T]) -> T:
    """NCCL blocks without a deadline, so the work gets a thread that can be left behind."""
    device = runtime.getDevice()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            runtime.setDevice(device)
            with relaxed_capture():
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)


class NcclTransport:
    def __init__(self, index: int, size: int, unique_id: bytes, deadline_s: float) -> None:
        self.index, self.size, self._deadline_s = index, size, deadline_s
        self._stream = WatchedStream()
        self._buffer = runtime.malloc(size * _MESSAGE_BYTES)
        self.nccl = self._in_time(
            lambda: WatchedNccl(size, unique_id, index, deadline_s), "create the Communicator with the same unique_id"
        )
        self._stream.raise_if_failed = self.nccl.raise_if_failed

    def _in_time(self, work: Callable[[], T], duty: str) -> T:
        try:
            return within(self._deadline_s, work)
        except TimeoutError:
            raise ResourceError(
                f"Rank {self.index} waited {self._deadline_s:g} s for the other ranks. All {self.size} must {duty}. "
                "If one is only slow, raise `timeout`."
            ) from None

    def all_to_all(self, parcels: list[T]) -> list[T]:
        payload = pickle.dumps(parcels)
        try:
            gathered = self._in_time(lambda: self._gather_bytes(payload), "make the same calls in the same order")
        except ResourceError as error:
            self.nccl.failure = self.nccl.failure or error  # so that the watchdog takes the message off the GPU
            raise
        return [pickle.loads(sent)[self.index] for sent in gathered]

    def _gather_bytes(self, payload: bytes) -> list[bytes]:
        lengths = self._gather(np.array([len(payload)], np.int64)).ravel()
        padded = np.frombuffer(payload.ljust(lengths.max(), b"\0"), np.uint8)
        pieces = [
            self._gather(padded[start : start + _MESSAGE_BYTES]) for start in range(0, len(padded), _MESSAGE_BYTES)
        ]
        return [row[:length].tobytes() for row, length in zip(np.hstack(pieces), lengths, strict=True)]

    def _gather(self, array: NDArray[Any]) -> NDArray[Any]:
        own = self._buffer + self.index * array.nbytes
        upload(own, array, self._stream)
        self.nccl.all_gather(own, self._buffer, array.nbytes, self._stream.ptr)
        return download(self._buffer, self.size * array.size, array.dtype, self._stream).reshape(self.size, -1)

    def close(self) -> None:
        self.nccl.close()
        runtime.free(self._buffer)
