"""Stores what each run said, for `orch logs` and for commands that follow it."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from orch.db.database import Database
from orch.db.tables import journal
from orch.journal_entry import Entry


def append_entries(connection: sa.Connection, run_id: int, entries: Sequence[Entry]) -> None:
    """The caller has locked the run or its attempt, so a run's ids rise in the order that they are committed."""
    if entries:
        rows = [{"run_id": run_id, "entry": msgspec.to_builtins(entry)} for entry in entries]
        connection.execute(journal.insert(), rows)


def read_entries(database: Database, run_id: int, after: int) -> dict[int, Entry]:
    query = journal.select().where(journal.c.run_id == run_id, journal.c.id > after).order_by(journal.c.id)
    with database.transaction() as connection:
        return {row.id: msgspec.convert(row.entry, Entry) for row in connection.execute(query)}
