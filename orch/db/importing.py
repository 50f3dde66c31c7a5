"""Stores what another tool recorded, once, and mends what an earlier release misread of it."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from orch.db.creation import Finished, NewRun, store_finished
from orch.db.database import Database
from orch.db.rows import insert_for_run, store_plan
from orch.db.tables import plans, results, runs, tags

_IS_EARLIER = runs.c.fingerprint.is_not(None) & runs.c.user.is_(None)  # no release that misread logs recorded a user


class Stored(NamedTuple):
    run_id: int
    is_new: bool
    was_read_again: bool = False


def store_import(
    database: Database, new: NewRun, finished: Finished, date: datetime | None = None, misread: int | None = None
) -> Stored:
    """What was imported before only gains the tags and the `date`. `misread` is a run to replace, keeping its id."""
    with database.transaction() as connection:
        store_plan(database, connection, new.subject)
        # Two imports of one file take turns from here on.
        connection.execute(plans.update().where(plans.c.digest == new.subject.digest).values(ranks=new.subject.ranks))
        same = sa.select(runs.c.id, _IS_EARLIER).where(runs.c.fingerprint == finished.fingerprint)
        known, is_earlier = connection.execute(same).first() or (misread, True)
        run_id = known if known and not is_earlier else store_finished(database, connection, new, finished, known)
        insert_for_run(database, connection, tags, run_id, [{"tag": tag} for tag in new.tags])
        if date:
            connection.execute(runs.update().where(runs.c.id == run_id).values(measured_at=date))
    return Stored(run_id, not known, bool(known and is_earlier))


class EarlierImports:
    """A misread run has another fingerprint than its log has today, so it is found by the figures that it holds."""

    def __init__(self, database: Database) -> None:
        self._database, self._by_hosts = database, defaultdict(list)
        columns = runs.c.id, runs.c.hosts, runs.c.state, runs.c.plan_path, plans.c.collective
        with database.transaction() as connection:
            for row in connection.execute(sa.select(*columns).join_from(runs, plans).where(_IS_EARLIER)):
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
                was_empty = row.state == "succeeded" and row.plan_path.rpartition("/")[2] == file_name
                if all(each in figures for each in times) if times else was_empty:
                    self._by_hosts[key].remove(row)
                    return int(row.id)
        return None
