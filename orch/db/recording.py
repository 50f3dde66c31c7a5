"""Writes an attempt's work as it goes. Each call is one transaction, and is refused once the attempt has ended."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from orch.db import tables
from orch.db.attempts import AttemptKey, finish_attempt, lose_attempt, renew, start_attempt
from orch.db.database import Database, patiently
from orch.db.journal import append_entries
from orch.errors import SupersededError
from orch.journal_entry import Entry
from orch.records import AgentInfo, Result, Skipped, State, Telemetry

T = TypeVar("T")
Row = dict[str, Any]
Samples = Sequence[Sequence[float]]  # by agent


def insert_for_run(
    database: Database, connection: sa.Connection, table: sa.Table, run_id: int, rows: list[Row]
) -> None:
    if rows:
        connection.execute(database.insert_if_new(table).values(run_id=run_id), rows)


def result_row(position: int, result: Result, samples_us: Samples = (), nccl_samples_us: Samples = ()) -> Row:
    row: Row = msgspec.to_builtins(result)
    return row | {"position": position, "samples_us": samples_us, "nccl_samples_us": nccl_samples_us}


def store_agents(database: Database, connection: sa.Connection, run_id: int, agents: Sequence[AgentInfo]) -> None:
    connection.execute(tables.agents.delete().where(tables.agents.c.run_id == run_id))
    rows = [msgspec.to_builtins(agent) | {"position": position} for position, agent in enumerate(agents)]
    insert_for_run(database, connection, tables.agents, run_id, rows)
    gpus = [agent.gpu for agent in agents if agent.gpu]
    summary = {
        "gpus_used": len({gpu.uuid for gpu in gpus}),
        "nodes": len({agent.node for agent in agents}),
        "hosts": " ".join(sorted({agent.host for agent in agents})) or None,
        "gpu_models": ", ".join(sorted({gpu.model for gpu in gpus})) or None,
    }
    connection.execute(tables.runs.update().where(tables.runs.c.id == run_id).values(summary))


class RunWriter:
    def __init__(self, database: Database, key: AttemptKey) -> None:
        self.database, self.key, self.run_id = database, key, key.run_id

    def _write_once(self, work: Callable[[sa.Connection], T], **attempt: object) -> T:
        with self.database.transaction() as connection:
            if not renew(self.database, connection, self.key, **attempt):
                raise SupersededError
            return work(connection)

    def _write(self, work: Callable[[sa.Connection], T], **attempt: object) -> T:
        return patiently(lambda: self._write_once(work, **attempt))

    def _set(self, connection: sa.Connection, values: Row) -> None:
        connection.execute(tables.runs.update().where(tables.runs.c.id == self.run_id).values(values))

    def begin(self, process: str) -> None:
        self._write(lambda _: None, process=process)

    def beat(self, entries: Sequence[Entry]) -> None:
        """Does not wait out an outage: the caller tries again."""
        self._write_once(lambda connection: append_entries(connection, self.run_id, entries))

    def describe(self, **values: Sequence[Skipped] | Sequence[Telemetry] | Sequence[str]) -> None:
        """Sets `skipped`, `telemetry` or `notes`."""
        self._write(lambda connection: self._set(connection, msgspec.to_builtins(values)))

    def placed(self, agents: Sequence[AgentInfo], setting: str) -> list[int]:
        """Returns the sizes that earlier attempts finished. If those ran in an unlike setting, they are dropped."""

        def work(connection: sa.Connection) -> list[int]:
            runs, results = tables.runs, tables.results
            if connection.scalar(sa.select(runs.c.setting).where(runs.c.id == self.run_id)) != setting:
                for table in (results, tables.traces):
                    connection.execute(table.delete().where(table.c.run_id == self.run_id))
            store_agents(self.database, connection, self.run_id, agents)
            self._set(connection, {"setting": setting})
            return list(connection.scalars(sa.select(results.c.size_bytes).where(results.c.run_id == self.run_id)))

        return self._write(work, placed=True)

    def add_results(self, rows: list[Row], traces: list[Row], error: str | None = None) -> None:
        """`error` is stored with the wrong result that caused it, so that the run fails whatever happens next."""

        def work(connection: sa.Connection) -> None:
            insert_for_run(self.database, connection, tables.results, self.run_id, rows)
            insert_for_run(self.database, connection, tables.traces, self.run_id, traces)
            if error:
                self._set(connection, {"error": error})

        self._write(work)

    def finish(self, entries: Sequence[Entry], state: State, cause: str | None = None) -> None:
        def work(connection: sa.Connection) -> None:
            append_entries(connection, self.run_id, entries)
            finish_attempt(connection, self.key, state, cause)

        self._write(work)

    def lose(
        self, entries: Sequence[Entry], cause: str, faulted: bool, resume_as: tuple[str, str] | None
    ) -> Entry | None:
        """Returns a notice if the run will resume.

        With `resume_as`, a back end and a process, this writer then holds the next attempt.
        """

        def work(connection: sa.Connection) -> tuple[Entry | None, AttemptKey | None]:
            append_entries(connection, self.run_id, entries)
            notice = lose_attempt(connection, self.key, cause, faulted=faulted, will_resume=bool(resume_as))
            if not (notice and resume_as):
                return notice, None
            return notice, start_attempt(self.database, connection, self.run_id, resume_as[0], process=resume_as[1])

        notice, following = self._write(work)
        self.key = following or self.key
        return notice
