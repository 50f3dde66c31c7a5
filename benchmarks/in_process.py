"""A group of agents on threads of this process, each with its own stream and launches."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadTransport:
    def __init__(self, index: int, table: list[Any], meeting: threading.Barrier) -> None:
        self.index, self.size = index, len(table)
        self._table, self._meeting = table, meeting

    def all_to_all(self, parcels: list[T]) -> list[T]:
        self._table[self.index] = parcels
        self._meeting.wait()
        received = [row[self.index] for row in self._table]
        self._meeting.wait()
        return received


def on_threads(count: int, work: Callable[[ThreadTransport], T]) -> list[T]:
    table, meeting = [None] * count, threading.Barrier(count)

    def guarded(index: int) -> T:
        try:
            return work(ThreadTransport(index, table, meeting))
        except BaseException:
            meeting.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(guarded, index) for index in range(count)]
    for future in futures:
        if (error := future.exception()) and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [future.result() for future in futures]
