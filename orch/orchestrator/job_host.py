"""What the dispatcher needs of whatever runs its Jobs."""

from typing import NamedTuple, Protocol

from orch.db.queue import RunningRun


class JobState(NamedTuple):
    ended: bool
    stopped: bool  # on request
    cause: str


class JobHost(Protocol):
    """A call raises `FaultError` if the host cannot be reached, and another error if it refuses that one request."""

    def submit(self, run: RunningRun) -> None:
        """Starts the Job that the run's attempt names."""

    def state(self, job: str) -> JobState | None:
        """None if the host has never heard of it."""

    def stop(self, job: str) -> None: ...

    def unfinished(self) -> dict[str, int]:
        """This service's Jobs, and their runs."""
