"""Every change of a run's state. Each starts with a conditional update, so of two rivals exactly one succeeds."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from orch.db.database import Database
from orch.db.journal import append_entries
from orch.db.tables import attempts, runs
from orch.errors import DatabaseError
from orch.journal_entry import Entry
from orch.phrases import METHODS, counted
from orch.records import UNFINISHED, State

Seats = Sequence[tuple[str, int]]  # for each agent, its node's id and how many ranks it hosts


class AttemptKey(NamedTuple):
    run_id: int
    number: int

    @property
    def is_open(self) -> sa.ColumnElement[bool]:
        return sa.and_(
            attempts.c.run_id == self.run_id, attempts.c.number == self.number, attempts.c.finished_at.is_(None)
        )


def start_attempt(
    database: Database,
    connection: sa.Connection,
    run_id: int,
    backend: str,
    *,
    seats: Seats = (),
    job: str | None = None,
    process: str | None = None,
) -> AttemptKey | None:
    """Takes a queued run, unless it was cancelled or taken first."""
    claim = runs.update().where(runs.c.id == run_id, runs.c.state == "queued")
    if not connection.execute(claim.values(state="running", backend=backend, method=METHODS[backend])).rowcount:
        return None
    key = AttemptKey(run_id, 1 + _count(connection, run_id))
    connection.execute(
        attempts.insert().values(
            **key._asdict(),
            started_at=datetime.now(UTC),
            faulted=False,
            job=job,
            seats=seats,
            placed=False,
            process=process,
            heartbeat=database.now,
        )
    )
    return key


def _count(connection: sa.Connection, run_id: int, *conditions: sa.ColumnElement[bool]) -> int:
    return connection.execute(sa.select(sa.func.count()).where(attempts.c.run_id == run_id, *conditions)).scalar_one()


def _close(connection: sa.Connection, key: AttemptKey, cause: str | None, faulted: bool = False) -> bool:
    closing = attempts.update().where(key.is_open).values(finished_at=datetime.now(UTC), cause=cause, faulted=faulted)
    return bool(connection.execute(closing).rowcount)


def _finish_run(connection: sa.Connection, run_id: int, was: State, state: State, cause: str | None) -> bool:
    values = {"state": state, "finished_at": datetime.now(UTC), "error": cause if state == "failed" else None}
    if not connection.execute(runs.update().where(runs.c.id == run_id, runs.c.state == was).values(values)).rowcount:
        return False
    append_entries(connection, run_id, [Entry(f"Run {run_id} {state}" + (f": {cause}" if cause else "."))])
    return True


def finish_attempt(connection: sa.Connection, key: AttemptKey, state: State, cause: str | None = None) -> None:
    if _close(connection, key, cause):
        _finish_run(connection, key.run_id, "running", state, cause)


def lose_attempt(
    connection: sa.Connection, key: AttemptKey, cause: str, *, faulted: bool = True, will_resume: bool = False
) -> Entry | None:
    """Queues the run again if it may be retried, and then returns the journal's notice of that. Otherwise it fails.

    A run that never went through the queue is retried only by its own command, which says so with `will_resume`.
    """
    if not _close(connection, key, cause, faulted):
        return None
    run = connection.execute(runs.select().where(runs.c.id == key.run_id)).one()
    retries = run.settings.get("retries", 0)
    if run.error:  # stored with a wrong result, which no retry may hide
        failure = run.error
    elif _count(connection, key.run_id, attempts.c.faulted) > retries:
        advice = f"It failed after {counted(retries + 1, 'attempt')}." if retries else "--retries would resume it."
        failure = f"{cause} {advice}"
    elif run.request is None and not will_resume:
        failure = f"{cause} 'orch rerun {key.run_id}' repeats it."
    else:
        connection.execute(runs.update().where(runs.c.id == key.run_id).values(state="queued"))
        notice = Entry(f"Run {key.run_id} will resume, since attempt {key.number} ended: {cause}", logging.WARNING)
        append_entries(connection, key.run_id, [notice])
        return notice
    _finish_run(connection, key.run_id, "running", "failed", failure)
    return None


def refuse_queued(connection: sa.Connection, run_id: int, error: str) -> None:
    _finish_run(connection, run_id, "queued", "failed", error)


def cancel_run(database: Database, run_id: int, cause: str) -> None:
    """Does nothing to a finished run. A runner stops when it next finds its attempt closed."""
    open_attempt = sa.select(attempts.c.number).where(attempts.c.run_id == run_id, attempts.c.finished_at.is_(None))
    while True:
        with database.transaction() as connection:
            if connection.scalar(sa.select(runs.c.state).where(runs.c.id == run_id)) not in UNFINISHED:
                return
            if number := connection.scalar(open_attempt):
                finish_attempt(connection, AttemptKey(run_id, number), "cancelled", cause)
            else:
                _finish_run(connection, run_id, "queued", "cancelled", cause)


def renew(database: Database, connection: sa.Connection, key: AttemptKey, **values: object) -> bool:
    """Records a heartbeat and locks the attempt until the transaction ends. False if it has been closed."""
    return bool(
        connection.execute(attempts.update().where(key.is_open).values(heartbeat=database.now, **values)).rowcount
    )


def reap(database: Database) -> None:
    """Ends the attempts whose runners have died. Every reader does this, so it needs no dispatcher."""
    query = sa.select(attempts, database.has_lapsed(attempts.c.heartbeat).label("lapsed"))
    with database.transaction() as connection:
        rows = connection.execute(query.where(attempts.c.finished_at.is_(None))).all()
    for row in rows:
        from orch import processes

        # A Job's process also dies when the Job is stopped, which only the dispatcher can tell from a fault.
        if row.process and not row.job and processes.is_local(row.process):
            cause = None if processes.find(row.process) else "The command that ran it was killed."
        else:
            cause = "Its runner stopped reporting, or its machine went down." if row.lapsed else None
        if cause:
            has_begun = bool(row.process or not row.job)
            # A reader may lack the right or the space to write.
            with suppress(DatabaseError), database.transaction() as connection:
                lose_attempt(connection, AttemptKey(row.run_id, row.number), cause, faulted=has_begun)
