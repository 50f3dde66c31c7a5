"""Creates runs: queued, started, refused or imported. Each is one transaction."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from orch.db import tables
from orch.db.database import Database
from orch.db.rows import insert_for_run, store_agents, store_plan, store_results
from orch.db.transitions import finish_run, start_attempt
from orch.db.values import JobRequest, PackedTrace, Sampled, Subject
from orch.plans.ir import Plan
from orch.records import AgentInfo, AttemptKey, Report, Result
from orch.settings import Settings


class NewRun(NamedTuple):
    subject: Subject | Plan
    settings: Settings
    tags: Sequence[str] = ()
    report: Report | None = None
    kind: str = "plan"


class Imported(NamedTuple):
    """What another tool recorded."""

    backend: str
    fingerprint: str
    notes: Sequence[str]
    method: str | None = None
    error: str | None = None
    agents: Sequence[AgentInfo] = ()
    results: Sequence[Result] = ()
    traces: Sequence[PackedTrace] = ()


def _insert(database: Database, connection: sa.Connection, new: NewRun, **values: Any) -> int:
    store_plan(database, connection, new.subject)
    row = {
        "plan_digest": new.subject.digest,
        "plan_path": new.subject.origin,
        "kind": new.kind,
        "state": "queued",
        "priority": new.settings.priority,
        "settings": msgspec.to_builtins(new.settings),
        "verdict": new.report and new.report.verdict,
        "findings": msgspec.to_builtins(new.report.findings if new.report else []),
        "created_at": datetime.now(UTC),
        **{name: [] for name in ("skipped", "notes", "telemetry")},
    }
    run_id: int = connection.execute(tables.runs.insert().values(row | values).returning(tables.runs.c.id)).scalar_one()
    insert_for_run(database, connection, tables.tags, run_id, [{"tag": tag} for tag in new.tags])
    return run_id


def create_queued(database: Database, new: NewRun, request: JobRequest) -> int:
    with database.transaction() as connection:
        return _insert(database, connection, new, request=msgspec.to_builtins(request))


def create_refused(database: Database, new: NewRun, error: str) -> int:
    with database.transaction() as connection:
        finish_run(connection, run_id := _insert(database, connection, new), "queued", "failed", error)
    return run_id


def create_started(database: Database, new: NewRun, backend: str, process: str) -> AttemptKey:
    """For a command that does the work itself. No dispatcher ever sees the run queued."""
    with database.transaction() as connection:
        key = start_attempt(database, connection, _insert(database, connection, new), backend, process=process)
    assert key
    return key


def create_imported(database: Database, new: NewRun, imported: Imported) -> tuple[int, bool]:
    """Returns the run's id, and whether it is new. What was imported before only gains the tags."""
    runs = tables.runs
    with database.transaction() as connection:
        store_plan(database, connection, new.subject)
        # Two imports of one file take turns from here on.
        same_plan = tables.plans.c.digest == new.subject.digest
        connection.execute(tables.plans.update().where(same_plan).values(ranks=new.subject.ranks))
        if earlier := connection.scalar(sa.select(runs.c.id).where(runs.c.fingerprint == imported.fingerprint)):
            insert_for_run(database, connection, tables.tags, earlier, [{"tag": tag} for tag in new.tags])
            return earlier, False
        run_id = _insert(
            database,
            connection,
            new,
            state="failed" if imported.error else "succeeded",
            finished_at=datetime.now(UTC),
            **{name: getattr(imported, name) for name in ("backend", "fingerprint", "notes", "method", "error")},
        )
        store_agents(database, connection, run_id, imported.agents)
        results = [Sampled(position, result) for position, result in enumerate(imported.results)]
        store_results(database, connection, run_id, results, imported.traces)
    return run_id, True
