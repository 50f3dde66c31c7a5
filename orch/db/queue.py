"""Reads the queue: who waits, and who runs where."""

import logging
from collections import Counter
from datetime import datetime
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from orch.db.attempts import AttemptKey
from orch.db.database import Database, records
from orch.db.tables import attempts, plans, results, runs
from orch.records import Settings, State


class Request(Struct, frozen=True):
    """What a Job needs to know of the command that queued its run."""

    log_level: int = logging.INFO
    folder: str | None = None  # where callbacks' modules may be
    relay: tuple[str, ...] = ()  # the domains of events to which the command subscribes


class QueuedRun(Struct, frozen=True, kw_only=True):
    id: int
    plan: str
    ranks: int
    backend: str | None  # of an earlier attempt
    settings: Settings
    created_at: datetime


class RunningRun(QueuedRun, frozen=True, kw_only=True):
    number: int
    job: str | None
    seats: list[tuple[str, int]]
    placed: bool
    process: str | None
    request: Request | None
    sizes_done: int

    @property
    def key(self) -> AttemptKey:
        return AttemptKey(self.id, self.number)


class QueueMark(NamedTuple):
    """Changes when a run joins or leaves the queue."""

    length: int
    sum_of_ids: int | None


_WAITING = (runs.c.id, plans.c.name.label("plan"), plans.c.ranks, runs.c.backend, runs.c.settings, runs.c.created_at)
_SIZES_DONE = sa.select(sa.func.count()).where(results.c.run_id == runs.c.id).scalar_subquery().label("sizes_done")
_RUNNING = (
    sa.select(*_WAITING, runs.c.request, _SIZES_DONE, attempts)
    .select_from(attempts.join(runs).join(plans))
    .where(attempts.c.finished_at.is_(None))
)
_QUEUE_MARK = sa.select(sa.func.count(), sa.func.sum(runs.c.id)).where(runs.c.state == "queued")


def waiting_runs(database: Database) -> list[QueuedRun]:
    """In the order that they start."""
    query = sa.select(*_WAITING).join_from(runs, plans).where(runs.c.state == "queued")
    with database.transaction() as connection:
        return msgspec.convert(records(connection, query.order_by(runs.c.priority.desc(), runs.c.id)), list[QueuedRun])


def snapshot(database: Database) -> tuple[list[RunningRun], QueueMark]:
    """The running runs, and the queue's mark. Cheap enough to poll."""
    with database.transaction() as connection:
        running = msgspec.convert(records(connection, _RUNNING), list[RunningRun])
        return sorted(running, key=lambda run: run.id), QueueMark(*connection.execute(_QUEUE_MARK).one())


def state_of(database: Database, run_id: int) -> State | None:
    with database.transaction() as connection:
        state: State | None = connection.scalar(sa.select(runs.c.state).where(runs.c.id == run_id))
    return state


def count_by_state(database: Database) -> Counter[str]:
    with database.transaction() as connection:
        rows = connection.execute(sa.select(runs.c.state, sa.func.count()).group_by(runs.c.state))
        return Counter(dict(rows.tuples().all()))
