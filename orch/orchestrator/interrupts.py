"""Lets an interrupted command cancel its runs and clear up, however often Ctrl-C is pressed meanwhile."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GRACE_SECONDS = 10


class InterruptHandler:
    """Raises `KeyboardInterrupt` for the first signal, and ignores those that follow within the grace period.

    Later ones raise again, so that a user can still leave a command whose database does not answer.
    """

    def __init__(self) -> None:
        self._first: float | None = None

    def __call__(self, *_: object) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first = now
        elif now < self._first + GRACE_SECONDS:
            return
        raise KeyboardInterrupt


@contextmanager
def one_interrupt() -> Iterator[None]:
    """Gives Ctrl-C to an `InterruptHandler` for a while, unless the calling program has a handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, InterruptHandler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def ignore_interrupts() -> None:
    """For the very end of a command. As Python shuts down, a signal would kill it, and replace its exit status."""
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
