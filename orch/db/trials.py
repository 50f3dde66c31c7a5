"""Remembers tuning trials by plan content, hardware and placement."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec
import sqlalchemy as sa

from orch.db.creation import store_plan
from orch.db.database import LARGEST_INTEGER, Database, records
from orch.db.history import plan_source
from orch.db.tables import plans, trials
from orch.plans.ir import Plan
from orch.records import Trial
from orch.tuning.results import Tuning

_IDENTITY = ("plan_digest", "dtype", "size_bytes", "threads", "split", "packet")


def store_plans(database: Database, tuned: Iterable[Plan]) -> None:
    with database.transaction() as connection:
        for plan in sorted(tuned, key=lambda plan: plan.digest):  # in one order, so that two searches cannot deadlock
            store_plan(database, connection, plan)


def store_trials(database: Database, setting: str, software: str, measured: Iterable[Trial]) -> None:
    """Each replaces the earlier trial of its candidate and size."""
    with database.transaction() as connection:
        for trial in measured:
            row = msgspec.to_builtins(trial) | {"setting": setting, "software": software}
            del row["best_so_far"]
            connection.execute(
                trials.delete().where(*(trials.c[name] == row[name] for name in ("setting", *_IDENTITY)))
            )
            connection.execute(trials.insert().values(**row, measured_at=datetime.now(UTC)))


def stored_trials(database: Database, setting: str, digests: Iterable[str], software: str | None = None) -> list[Trial]:
    query = trials.select().where(trials.c.setting == setting, trials.c.plan_digest.in_(list(digests)))
    with database.transaction() as connection:
        rows = records(connection, query if software is None else query.where(trials.c.software == software))
    return msgspec.convert(rows, list[Trial])


def stored_tunings(database: Database, collective: str, ranks: int | None) -> list[Tuning]:
    """One for each setting, the most recently tuned first. Unlike settings are never mixed."""
    columns = (trials.c[name] for name in ("setting", *Trial.__struct_fields__) if name in trials.c)
    query = sa.select(*columns, plans.c.ranks).join_from(trials, plans).where(plans.c.collective == collective)
    if ranks is not None:
        query = query.where(plans.c.ranks == max(0, min(ranks, LARGEST_INTEGER)))
    with database.transaction() as connection:
        rows = records(connection, query.order_by(trials.c.measured_at.desc()))
    by_setting = defaultdict(list)
    for row, trial in zip(rows, msgspec.convert(rows, list[Trial]), strict=True):
        by_setting[row["setting"], row["ranks"]].append(trial)
    return [
        Tuning(collective, count, setting, found, lambda digest: plan_source(database, digest))
        for (setting, count), found in by_setting.items()
    ]
