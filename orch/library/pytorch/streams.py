"""The order of a group's calls on PyTorch's streams, and the `Work` that stands for one."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orch.errors import FaultError

_POLL_SECONDS = 0.0005


class StreamOrder:
    """A Communicator's calls must not overlap, so each stream that takes over waits for the one before.

    PyTorch's helpers for streams take several microseconds each, so this keeps its own objects.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self.side = self._last = torch.cuda.Stream(device, priority=-1)
        self._streams: dict[int, Any] = {}
        self._handover = torch.cuda.Event()
        self.spare_events: list[Any] = []

    def current(self) -> Any:
        handle = torch._C._cuda_getCurrentRawStream(self.device)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self.device)
        return self._streams[handle]

    def take_turn(self, stream: Any) -> Any:
        if stream is not self._last:
            # A capture cannot wait for work outside it, and PyTorch has waited for all of that as it began.
            if _is_capturing(stream) == _is_capturing(self._last):
                self._follow(self._last, stream)
            self._last = stream
        return stream

    def branch_off(self) -> Any:
        """The side stream takes the turn, after all that is on the current one."""
        self._follow(self.current(), self.side)
        return self.take_turn(self.side)

    def _follow(self, earlier: Any, later: Any) -> None:
        self._handover.record(earlier)
        self._handover.wait(later)


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())


class Enqueued(dist.Work):  # type: ignore[misc]
    """All that is on a stream so far. As with NCCL, `wait` holds the caller's stream, and with a timeout the host."""

    def __init__(
        self, order: StreamOrder, stream: Any, results: list[Any], raise_if_failed: Callable[[], None], blocks: bool
    ) -> None:
        super().__init__()
        self._order, self._stream, self._results = order, stream, results
        self._raise_if_failed, self._blocks = raise_if_failed, blocks
        self._event, self._future = order.spare_events.pop() if order.spare_events else torch.cuda.Event(), None
        self._event.record(stream)

    def __del__(self) -> None:
        """A stream that waits for an event is not affected when that is recorded again."""
        self._order.spare_events.append(self._event)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._event.wait(self._order.current())
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._event.query():
                if time.monotonic() > deadline:
                    raise FaultError(f"A collective did not end within {timeout.total_seconds():g} s. A rank is late.")
                time.sleep(_POLL_SECONDS)
        elif self._blocks and not _is_capturing(self._stream):
            self._event.synchronize()
        self._raise_if_failed()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        done: bool = self._event.query()
        self._raise_if_failed()
        return done

    def result(self) -> list[Any]:
        return self._results

    def get_future(self) -> Any:
        if self._future is None:
            self._future = future = torch.futures.Future(devices=[self._stream.device])
            with torch.cuda.stream(self._stream):
                future.set_result(self._results)
        return self._future


class InStreamOrder(dist.Work):  # type: ignore[misc]
    """For a call on the caller's own stream. PyTorch's C++ cannot take None from a Python group."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True
