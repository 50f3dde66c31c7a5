"""Opens a database, brings its schema up to date, and owns its transactions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from orch.db.tables import REVISION
from orch.errors import DatabaseError, UsageError
from orch.home import orch_home

_BUSY_SECONDS = 60


def _resolve(location: str | os.PathLike[str] | None) -> sa.URL:
    text = os.fspath(location or os.environ.get("ORCH_DB_URL") or orch_home() / "orch.db")
    advice = "Give a file's path, or a URL such as sqlite:////data/orch.db."
    try:
        url = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        raise UsageError(f"The database URL cannot be parsed. {advice}") from None
    if url.get_backend_name() != "sqlite":
        raise UsageError(f"{url.get_backend_name()} databases are not supported. {advice}")
    if url.database in (None, "", ":memory:"):
        raise UsageError(f"A database in memory would forget every run. {advice}")
    return url.set(database=str(Path(url.database or "").expanduser().absolute()))


class Database:
    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        url = _resolve(location)
        self.name = str(url.database)
        try:
            Path(self.name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._failure(error.strerror) from None
        # No pool: a command's few transactions may be hours apart.
        self._engine = sa.create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, poolclass=sa.NullPool)
        with self.transaction() as connection:
            if _revision(connection) != REVISION:
                self._migrate(connection)

    def _failure(self, cause: object) -> DatabaseError:
        return DatabaseError(
            f"Cannot use the database {self.name}: {cause}. Check the path, its permissions and the free space, "
            "or choose another with --db."
        )

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._failure(error.orig) from None

    def insert_if_new(self, table: sa.Table, **values: Any) -> sa.Executable:
        return sqlite.insert(table).values(values).on_conflict_do_nothing()

    def _migrate(self, connection: sa.Connection) -> None:
        # Alembic is slow to import, and rarely needed.
        from alembic import command, config, script

        # Of several first commands, one migrates. The rest wait here, and then find nothing to do.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "orch.db:migrations")
        known = {step.revision for step in script.ScriptDirectory.from_config(settings).walk_revisions()}
        if (found := _revision(connection)) and found not in known:
            raise DatabaseError(
                f"The database {self.name} has schema {found}, from a newer orch or another program. It was left "
                "untouched. Upgrade orch, or choose another with --db."
            )
        command.upgrade(settings, "head")


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision
