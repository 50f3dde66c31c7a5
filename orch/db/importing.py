"""Stores what another tool recorded, once, and mends what an earlier release misread of it."""

from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from orch.db.creation import Finished, NewRun, store_finished
from orch.db.database import Database
from orch.db.rows import insert_for_run, store_plan
from orch.db.tables import plans, results, runs, tags

_IS_EARLIER = runs.c.fingerprint.is_not(None) & runs.c.user.is_(None)  # the first release recorded no user
_HAD_NO_ROW = runs.c.error == "The test has no row that can be read."
# Later ones stored JSON in a GPU's name, and found no row in these two tests.
_MAY_BE_MISREAD = _IS_EARLIER | (
    runs.c.fingerprint.is_not(None)
    & (runs.c.gpu_models.contains('"') | (_HAD_NO_ROW & plans.c.collective.in_(("alltoallv", "hypercube"))))
)


class Dating(NamedTuple):
    """What one command says of when its tests ran."""

    started: datetime  # all its runs are created at this moment, which shows a diagnosis that they came together
    date: datetime | None = None
    corrects: bool = False  # whether the date replaces one that is stored


class Stored(NamedTuple):
    run_id: int
    is_new: bool
    was_read_again: bool = False
    kept_its_date: bool = False  # although another was given


def store_import(
    database: Database, new: NewRun, finished: Finished, dating: Dating | None = None, misread: int | None = None
) -> Stored:
    """Stores a run unless it was imported before, and adds the tags. `misread` is a run to replace, keeping its id."""
    dating = dating or Dating(datetime.now(UTC))
    with database.transaction() as connection:
        store_plan(database, connection, new.subject)
        # Two imports of one file take turns from here on.
        connection.execute(plans.update().where(plans.c.digest == new.subject.digest).values(ranks=new.subject.ranks))
        stored = sa.select(runs.c.id, runs.c.created_at, runs.c.measured_at, _IS_EARLIER.label("is_earlier"))
        same = connection.execute(stored.where(runs.c.fingerprint == finished.fingerprint)).first()
        known = same or (connection.execute(stored.where(runs.c.id == misread)).first() if misread else None)
        if same and not same.is_earlier:
            run_id, was_read_again = same.id, False
        else:
            run_id = store_finished(database, connection, new, finished, known.id if known else None)
            was_read_again = bool(known)
        insert_for_run(database, connection, tags, run_id, [{"tag": tag} for tag in new.tags])
        date = _date_to_keep(known.measured_at, known.created_at, dating) if known else dating.date
        if was_read_again or not known:
            date = date or finished.measured_at
        # An earlier release left some options out of the method.
        values = {"method": finished.method, "measured_at": date} | ({} if known else {"created_at": dating.started})
        connection.execute(runs.update().where(runs.c.id == run_id).values(values))
    return Stored(run_id, not known, was_read_again, dating.date not in (None, date))


def _date_to_keep(stored: datetime | None, imported_at: datetime, dating: Dating) -> datetime | None:
    """A run without a date takes the given one, unless that is too late: no test ran after its log was imported."""
    if dating.date and (dating.corrects or (not stored and dating.date <= imported_at)):
        return dating.date
    return stored


class EarlierImports:
    """A misread run has another fingerprint than its log has today, so it is found by the figures that it holds."""

    def __init__(self, database: Database) -> None:
        self._database, self._by_hosts = database, defaultdict(list)
        columns = (
            runs.c.id,
            runs.c.hosts,
            runs.c.state,
            runs.c.plan_path,
            plans.c.collective,
            _HAD_NO_ROW.label("had_no_row"),
        )
        with database.transaction() as connection:
            for row in connection.execute(sa.select(*columns).join_from(runs, plans).where(_MAY_BE_MISREAD)):
                self._by_hosts[row.hosts, row.collective].append(row)

    def take_misread(
        self, collective: str, hosts: Collection[str], file_name: str, figures: Collection[tuple[int, float | None]]
    ) -> int | None:
        """`figures` has each size with every number that the log prints for it."""
        for key in ((" ".join(sorted(hosts)), collective), (None, collective)):
            for row in self._by_hosts.get(key, ()):
                held = sa.select(results.c.size_bytes, results.c.time_us).where(results.c.run_id == row.id)
                with self._database.transaction() as connection:
                    times = [(size, time_us) for size, time_us in connection.execute(held)]
                was_empty = (row.state == "succeeded" or row.had_no_row) and row.plan_path.rpartition("/")[
                    2
                ] == file_name
                if all(each in figures for each in times) if times else was_empty:
                    self._by_hosts[key].remove(row)
                    return int(row.id)
        return None
