"""Starts and ends runs from outside their runners. Each call is one transaction, and does nothing if a rival won."""

from contextlib import suppress

import sqlalchemy as sa

from orch.db import transitions
from orch.db.database import Database
from orch.db.tables import attempts, runs
from orch.errors import DatabaseError
from orch.records import UNFINISHED, AttemptKey, Seats, State


def claim_run(database: Database, run_id: int, backend: str, seats: Seats, job: str) -> AttemptKey | None:
    with database.transaction() as connection:
        return transitions.start_attempt(database, connection, run_id, backend, seats=seats, job=job)


def keep_alive(database: Database, key: AttemptKey) -> None:
    """On behalf of a runner that is still starting."""
    with database.transaction() as connection:
        transitions.renew(database, connection, key)


def lose_attempt(database: Database, key: AttemptKey, cause: str, *, faulted: bool = True) -> None:
    """The run is queued again if it has a retry left. Only a fault uses one up."""
    with database.transaction() as connection:
        transitions.lose_attempt(connection, key, cause, faulted=faulted)


def cancel_attempt(database: Database, key: AttemptKey, cause: str) -> None:
    with database.transaction() as connection:
        transitions.finish_attempt(connection, key, "cancelled", cause)


def refuse_queued(database: Database, run_id: int, error: str) -> None:
    with database.transaction() as connection:
        transitions.finish_run(connection, run_id, "queued", "failed", error)


def end_run(database: Database, run_id: int, state: State, cause: str) -> None:
    """Whether it is queued or running. A runner stops when it next finds its attempt closed."""
    open_attempt = sa.select(attempts.c.number).where(attempts.c.run_id == run_id, attempts.c.finished_at.is_(None))
    while True:
        with database.transaction() as connection:
            if connection.scalar(sa.select(runs.c.state).where(runs.c.id == run_id)) not in UNFINISHED:
                return
            if number := connection.scalar(open_attempt):
                transitions.finish_attempt(connection, AttemptKey(run_id, number), state, cause)
            else:
                transitions.finish_run(connection, run_id, "queued", state, cause)


def reap(database: Database) -> None:
    """Ends the attempts whose runners have died. Every reader does this, so it needs no dispatcher."""
    columns = attempts.c.run_id, attempts.c.number, attempts.c.process, attempts.c.job
    query = sa.select(*columns, database.has_lapsed(attempts.c.heartbeat).label("lapsed"))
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
            with suppress(DatabaseError):
                lose_attempt(database, AttemptKey(row.run_id, row.number), cause, faulted=has_begun)
