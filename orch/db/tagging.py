"""Adds tags to stored runs, and removes them."""

from collections.abc import Sequence

from orch.db.database import Database
from orch.db.rows import insert_for_run
from orch.db.tables import tags


def retag(database: Database, run_ids: Sequence[int], added: Sequence[str], removed: Sequence[str]) -> None:
    with database.transaction() as connection:
        for run_id in run_ids:
            connection.execute(tags.delete().where(tags.c.run_id == run_id, tags.c.tag.in_(removed)))
            insert_for_run(database, connection, tags, run_id, [{"tag": tag} for tag in added])
