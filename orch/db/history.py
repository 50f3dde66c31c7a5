"""Reads runs back."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from orch.db.attempts import reap
from orch.db.database import LARGEST_INTEGER, Database, records
from orch.db.filters import Filters, Moment, tagged
from orch.db.location import Location
from orch.db.tables import agents, attempts, plans, results, tags
from orch.db.tables import runs as runs_table
from orch.errors import UsageError
from orch.records import Attempt, Result, Run

RunLike = Run | int | str
_RUNS_PER_PAGE = 500


def runs(
    *,
    plan: str | None = None,
    collective: str | None = None,
    ranks: int | None = None,
    backend: str | None = None,
    gpu: str | None = None,
    host: str | None = None,
    state: str | None = None,
    tag: str | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    limit: int | None = None,
    db: Location = None,
) -> list[Run]:
    """Stored runs, newest first. `plan` is a name, or at least the first 8 digits of a digest."""
    filters = Filters(plan, collective, ranks, backend, gpu, host, state, tag, since, until)
    return list(select_runs(Database(db), filters.conditions(), limit))


def find_run(database: Database, reference: RunLike) -> Run:
    """`reference` is a run, an id, "last", or a tag, which names the newest run that has it."""
    text = str(reference.id if isinstance(reference, Run) else reference)
    if text == "last":
        conditions, missing = [], "There are no runs yet. Start one with 'orch submit PLAN'."
    elif text.isascii() and text.isdigit():
        conditions = [runs_table.c.id == min(int(text.lstrip("0")[:11] or 0), LARGEST_INTEGER)]
        missing = f"There is no run {text}. 'orch runs' lists them."
    else:
        conditions, missing = ([tagged(text)], f"No run has the tag {text!r}. 'orch runs' lists runs and their tags.")
    for run in select_runs(database, conditions, 1):
        return run
    raise UsageError(f"{missing} (database: {database.name})")


def plan_source(database: Database, digest: str) -> bytes:
    with database.transaction() as connection:
        return zlib.decompress(
            connection.execute(sa.select(plans.c.source).where(plans.c.digest == digest)).scalar_one()
        )


def samples_of(database: Database, run: Run) -> list[list[list[float]]]:
    """Microseconds, by result, then by agent."""
    query = sa.select(results.c.samples_us).where(results.c.run_id == run.id).order_by(results.c.position)
    with database.transaction() as connection:
        return list(connection.scalars(query.limit(len(run.results))))


def runs_of_plan(database: Database, digest: str, limit: int) -> list[Run]:
    return list(select_runs(database, [runs_table.c.plan_digest == digest, runs_table.c.state == "succeeded"], limit))


def select_runs(database: Database, conditions: Sequence[sa.ColumnElement[bool]], limit: int | None) -> Iterator[Run]:
    if limit is not None and limit < 1:
        raise UsageError(f"The limit is {limit}. Give 1 or more.")
    reap(database)
    query = sa.select(runs_table.c.id).where(*conditions).order_by(runs_table.c.id.desc())
    with database.transaction() as connection:
        ids = list(connection.scalars(query.limit(limit and min(limit, LARGEST_INTEGER))))
    return read_runs(database, ids)


def read_runs(database: Database, ids: list[int]) -> Iterator[Run]:
    """Newest first. Reads a page at a time, so that a slow consumer holds no lock."""
    for start in range(0, len(ids), _RUNS_PER_PAGE):
        yield from _read_page(database, ids[start : start + _RUNS_PER_PAGE])


def _read_page(database: Database, ids: list[int]) -> list[Run]:
    query = (
        sa.select(runs_table, plans.c.name.label("plan"), plans.c.collective, plans.c.ranks)
        .join_from(runs_table, plans)
        .where(runs_table.c.id.in_(ids))
        .order_by(runs_table.c.id.desc())
    )
    with database.transaction() as connection:
        rows = records(connection, query)
        tags_of = _by_run(connection, tags, ["tag"], ids)
        parts = {
            "agents": _by_run(connection, agents, agents.c.keys(), ids),
            "results": _by_run(connection, results, Result.__struct_fields__, ids),
            "attempts": _by_run(connection, attempts, Attempt.__struct_fields__, ids),
        }
    for row in rows:
        row |= {name: part[row["id"]] for name, part in parts.items()}
        row["tags"] = sorted(entry["tag"] for entry in tags_of[row["id"]])
    return msgspec.convert(rows, list[Run])


def _by_run(
    connection: sa.Connection, table: sa.Table, columns: Sequence[str], ids: list[int]
) -> dict[int, list[dict[str, Any]]]:
    grouped = defaultdict(list)
    query = sa.select(table.c.run_id.label("run"), *(table.c[name] for name in columns)).order_by(*table.primary_key)
    for row in records(connection, query.where(table.c.run_id.in_(ids))):
        grouped[row["run"]].append(row)
    return grouped
