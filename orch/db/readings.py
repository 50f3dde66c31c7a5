"""Reads the little that a diagnosis needs of many runs, at a fraction of the cost of whole records."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from orch.db.database import Database, reading_runs
from orch.db.history import in_pages
from orch.db.tables import agents, plans, results, runs
from orch.kinds import KINDS
from orch.settings import Settings

Cell = tuple[int, str, bool, str | None]  # size, data type, in place, candidate
_TIMED = [name for name, kind in KINDS.items() if kind.has_times]


class Reading(NamedTuple):
    run_id: int
    plan: str
    collective: str
    ranks: int
    nodes: int
    hosts: tuple[str, ...]
    backend: str
    has_failed: bool
    settings: Settings
    nccl_settings: dict[str, str]
    setup: Hashable  # the plan, the hardware and the way of timing
    times: dict[Cell, float]


def readings(database: Database, ids: Sequence[int]) -> Iterator[Reading]:
    """Of those runs that were placed, and have succeeded or failed."""
    return in_pages(partial(_read_page, database), ids)


def _read_page(database: Database, ids: Sequence[int]) -> list[Reading]:
    own = ("id", "state", "nodes", "hosts", "backend", "settings", "plan_digest", "gpus_used", "gpu_models", "method")
    query = (
        sa.select(*(runs.c[name] for name in own), plans.c.name, plans.c.collective, plans.c.ranks)
        .add_columns(sa.cast(agents.c.nccl_settings, sa.Text).label("nccl"))
        .select_from(runs.join(plans).join(agents, (agents.c.run_id == runs.c.id) & (agents.c.position == 0)))
        .where(runs.c.id.in_(ids), runs.c.state.in_(("succeeded", "failed")), runs.c.kind.in_(_TIMED))
    )
    cells = sa.select(*results.c["run_id", "time_us", "size_bytes", "dtype", "inplace", "candidate"])
    times: dict[int, dict[Cell, float]] = defaultdict(dict)
    with reading_runs(database, ids) as connection:
        timed = cells.where(results.c.run_id.in_(ids), results.c.time_us > 0)
        for run_id, time_us, size, dtype, inplace, candidate in connection.execute(timed).all():
            times[run_id][int(size), dtype, inplace, candidate] = float(time_us)
        return [
            Reading(
                *(row.id, row.name, row.collective, row.ranks, row.nodes, tuple(row.hosts.split()), row.backend),
                row.state == "failed",
                msgspec.convert(row.settings, Settings),
                dict(json.loads(row.nccl)),
                (row.plan_digest, row.backend, row.nodes, row.gpus_used, row.gpu_models, row.method),
                times[row.id],
            )
            for row in connection.execute(query)
            if row.hosts
        ]
