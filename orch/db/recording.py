"""Writes a run as it goes. Each call is one transaction."""

import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from orch.db import tables
from orch.db.database import Database
from orch.db.traces import trace_row
from orch.plans.ir import Plan
from orch.records import AgentInfo, HostSpan, Report, Result, Settings, Skipped, State, Telemetry
from orch.traces import Trace


def store_plan(database: Database, connection: sa.Connection, plan: Plan) -> None:
    values = {"digest": plan.digest, "name": plan.name, "collective": plan.collective, "ranks": plan.ranks}
    connection.execute(database.insert_if_new(tables.plans, **values, source=zlib.compress(plan.source)))


class RunWriter:
    """Creates a running run."""

    def __init__(
        self,
        database: Database,
        plan: Plan,
        settings: Settings,
        tags: Sequence[str],
        backend: str | None,
        report: Report | None,
    ) -> None:
        self._database = database
        self._results = 0
        run = tables.runs.insert().values(
            plan_digest=plan.digest,
            plan_path=plan.origin,
            state="running",
            backend=backend,
            settings=msgspec.to_builtins(settings),
            skipped=[],
            verdict=report and report.verdict,
            findings=msgspec.to_builtins(report.findings if report else []),
            notes=[],
            telemetry=[],
            created_at=datetime.now(UTC),
        )
        with database.transaction() as connection:
            store_plan(database, connection, plan)
            self.run_id: int = connection.execute(run.returning(tables.runs.c.id)).scalar_one()
            self._insert(connection, tables.tags, [{"tag": tag} for tag in set(tags)])

    def _insert(self, connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
        if rows:
            connection.execute(table.insert().values(run_id=self.run_id), rows)

    def _update(self, connection: sa.Connection, **values: Any) -> None:
        """A finished run never changes."""
        runs = tables.runs
        connection.execute(runs.update().where(runs.c.id == self.run_id, runs.c.state == "running").values(values))

    def placed(self, agents: Sequence[AgentInfo], skipped: Sequence[Skipped], notes: Sequence[str]) -> None:
        rows = [msgspec.to_builtins(agent) | {"position": position} for position, agent in enumerate(agents)]
        with self._database.transaction() as connection:
            self._insert(connection, tables.agents, rows)
            self._update(connection, skipped=msgspec.to_builtins(skipped), notes=notes)

    def add_result(self, result: Result, samples_us: list[list[float]], nccl_samples_us: list[list[float]]) -> None:
        row = msgspec.to_builtins(result) | {"position": self._results}
        row |= {"samples_us": samples_us, "nccl_samples_us": nccl_samples_us}
        with self._database.transaction() as connection:
            self._insert(connection, tables.results, [row])
        self._results += 1

    def add_trace(self, trace: Trace, host_spans: Sequence[HostSpan]) -> None:
        with self._database.transaction() as connection:
            self._insert(connection, tables.traces, [trace_row(trace, host_spans)])

    def add_telemetry(self, telemetry: Sequence[Telemetry]) -> None:
        with self._database.transaction() as connection:
            self._update(connection, telemetry=msgspec.to_builtins(telemetry))

    def finish(self, state: State, error: str | None = None) -> None:
        with self._database.transaction() as connection:
            self._update(connection, state=state, error=error, finished_at=datetime.now(UTC))
