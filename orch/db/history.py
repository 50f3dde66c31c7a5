"""Reads runs back."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, get_args

import msgspec
import sqlalchemy as sa

from orch.db.database import Database
from orch.db.tables import agents, plans, results, tags
from orch.db.tables import runs as runs_table
from orch.errors import UsageError
from orch.plans.collectives import collective_name
from orch.records import Result, Run, State

_LARGEST_ID = 2**31 - 1
_RUNS_PER_QUERY = 5000  # below SQLite's limit on parameters


def runs(
    *,
    plan: str | None = None,
    collective: str | None = None,
    ranks: int | None = None,
    backend: str | None = None,
    state: str | None = None,
    tag: str | None = None,
    limit: int | None = None,
    db: str | os.PathLike[str] | None = None,
) -> list[Run]:
    """Stored runs, newest first. `plan` is a name, or at least the first 8 digits of a digest."""
    if state and state.lower() not in get_args(State):
        raise UsageError(f"{state!r} is not a state. Use one of {', '.join(get_args(State))}.")
    if limit is not None and limit < 1:
        raise UsageError(f"The limit is {limit}. Give 1 or more.")
    equalities = (
        (plans.c.collective, collective and collective_name(collective)),
        (plans.c.ranks, ranks and min(ranks, _LARGEST_ID)),
        (runs_table.c.backend, backend and backend.lower()),
        (runs_table.c.state, state and state.lower()),
    )
    conditions = [column == value for column, value in equalities if value is not None]
    if plan is not None:
        by_digest = plans.c.digest.startswith(plan) if re.fullmatch("[0-9a-f]{8,64}", plan) else sa.false()
        conditions.append((plans.c.name == plan) | by_digest)
    if tag is not None:
        conditions.append(_tagged(tag))
    return _select(Database(db), conditions, limit and min(limit, _LARGEST_ID))


def find_run(database: Database, reference: int | str) -> Run:
    """`reference` is an id, "last", or a tag, which names the newest run that has it."""
    text = str(reference)
    if text == "last":
        conditions, missing = [], "There are no runs yet. Start one with 'orch submit PLAN'."
    elif text.isascii() and text.isdigit():
        conditions = [runs_table.c.id == min(int(text.lstrip("0")[:11] or 0), _LARGEST_ID)]
        missing = f"There is no run {text}. 'orch runs' lists them."
    else:
        conditions, missing = ([_tagged(text)], f"No run has the tag {text!r}. 'orch runs' lists runs and their tags.")
    for run in _select(database, conditions, 1):
        return run
    raise UsageError(f"{missing} (database: {database.name})")


def plan_source(database: Database, digest: str) -> bytes:
    with database.transaction() as connection:
        return zlib.decompress(
            connection.execute(sa.select(plans.c.source).where(plans.c.digest == digest)).scalar_one()
        )


def _tagged(tag: str) -> sa.ColumnElement[bool]:
    return runs_table.c.id.in_(sa.select(tags.c.run_id).where(tags.c.tag == tag.encode(errors="replace").decode()))


def _select(database: Database, conditions: Sequence[sa.ColumnElement[bool]], limit: int | None) -> list[Run]:
    query = (
        sa.select(runs_table, plans.c.name.label("plan"), plans.c.collective, plans.c.ranks)
        .join_from(runs_table, plans)
        .where(*conditions)
        .order_by(runs_table.c.id.desc())
        .limit(limit)
    )
    with database.transaction() as connection:
        rows = records(connection, query)
        ids = [row["id"] for row in rows]
        tags_of = _by_run(connection, tags, ["tag"], ids)
        agents_of = _by_run(connection, agents, agents.c.keys(), ids)
        results_of = _by_run(connection, results, Result.__struct_fields__, ids)
    return [
        msgspec.convert(
            {
                **row,
                "tags": [entry["tag"] for entry in tags_of[row["id"]]],
                "agents": agents_of[row["id"]],
                "results": results_of[row["id"]],
                "gpus_used": len({agent["gpu"]["uuid"] for agent in agents_of[row["id"]] if agent["gpu"]}),
                "nodes": len({agent["node"] for agent in agents_of[row["id"]]}),
            },
            Run,
        )
        for row in rows
    ]


def _by_run(
    connection: sa.Connection, table: sa.Table, columns: Sequence[str], ids: list[int]
) -> dict[int, list[dict[str, Any]]]:
    grouped = defaultdict(list)
    query = sa.select(table.c.run_id.label("run"), *(table.c[name] for name in columns)).order_by(*table.primary_key)
    for start in range(0, len(ids), _RUNS_PER_QUERY):
        for row in records(connection, query.where(table.c.run_id.in_(ids[start : start + _RUNS_PER_QUERY]))):
            grouped[row["run"]].append(row)
    return grouped


def records(connection: sa.Connection, query: sa.Executable) -> list[dict[str, Any]]:
    rows = connection.execute(query)
    names = list(map(str, rows.keys()))  # msgspec refuses SQLAlchemy's subclass of str
    return [dict(zip(names, row, strict=True)) for row in rows]
