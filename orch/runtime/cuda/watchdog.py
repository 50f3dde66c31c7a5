"""NCCL in a caller's own process, where orch never waits for the stream and no driver can kill a hung agent."""

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from cuda.bindings import driver as cuda
from cupy.cuda import driver, runtime

from orch.errors import FaultError, OrchError
from orch.plans.nccl import PAIRS
from orch.runtime.cuda.launching import relaxed_capture
from orch.runtime.cuda.memory import HostWords
from orch.runtime.cuda.nccl import Enqueue, Nccl, OwnCall, Parcel

_LOOK_SECONDS = 0.1
_INSIDE, _BEGUN = 0, 1  # the GPU sets both words as an exchange begins, and clears the first as it ends


class WatchedNccl(Nccl):
    """A thread aborts it after a failure, or once an exchange has lasted `deadline_s`. Streams then go on."""

    def __init__(self, size: int, unique_id: bytes, rank: int, deadline_s: float) -> None:
        super().__init__(size, unique_id, rank)
        self._deadline_s, self._flags = deadline_s, HostWords(2)  # never freed: a caller's graph may write to them
        self._enqueueing_since = math.inf  # NCCL connects to a peer inside the first call that needs it
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=[runtime.getDevice()], daemon=True)
        self._watcher.start()

    def exchange(self, parcels: Iterable[Parcel]) -> Enqueue:
        return self._watched(super().exchange(parcels))

    def collective(self, call: OwnCall) -> Enqueue:
        enqueue = super().collective(call)
        return self._watched(enqueue) if call.collective in PAIRS else enqueue  # the others are exchanges

    def _watched(self, exchange: Enqueue) -> Enqueue:
        flags = self._flags.address

        def enqueue(stream: int) -> None:
            self._enqueueing_since = time.monotonic()
            try:
                driver.check_status(*cuda.cuStreamWriteValue64(stream, flags, 1 << 32 | 1, 0))
                exchange(stream)
                driver.check_status(*cuda.cuStreamWriteValue32(stream, flags, 0, 0))
            finally:
                self._enqueueing_since = math.inf

        return enqueue

    def _watch(self, device: int) -> None:
        runtime.setDevice(device)
        words, last_moved = self._flags.words, time.monotonic()
        with relaxed_capture():
            with suppress(OrchError):
                while not self._closing.wait(_LOOK_SECONDS):
                    if words[_BEGUN] or not words[_INSIDE]:
                        words[_BEGUN], last_moved = 0, time.monotonic()
                    if time.monotonic() > min(last_moved, self._enqueueing_since) + self._deadline_s:
                        self.failure = FaultError(
                            f"Rank {self._rank} waited {self._deadline_s:g} s in an NCCL exchange, so a peer or a link "
                            "is gone. Create a new Communicator. If a peer is only slow, raise `timeout`."
                        )
                    self.raise_if_failed()
            self.abort()

    def close(self) -> None:
        """Blocks while a captured graph still holds NCCL work."""
        self._closing.set()
        self._watcher.join()
