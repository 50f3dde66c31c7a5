"""Runs a user's query. The database itself refuses any change, so no SQL is parsed here."""

import sqlite3
import time
from typing import Any

import sqlalchemy as sa

from orch.db.database import Database
from orch.errors import UsageError

MAX_ROWS = 1_000_000
VIEWS = ("v_runs", "v_results", "v_tags", "v_agents", "v_attempts", "v_trials")
_HARMLESS_PRAGMAS = ("table_info", "table_list", "table_xinfo", "index_list")


def run_query(database: Database, query: str, seconds: float) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Returns the columns' names and every row, so that no lock is held while they are printed."""
    if "\0" in query or not query.strip() or query.encode(errors="replace").decode() != query:
        raise UsageError("The query is empty, or is not text. Give one, such as 'SELECT * FROM v_runs LIMIT 5'.")
    with database.transaction() as connection:
        try:
            (_lock_file if database.is_sqlite else _lock_server)(connection, seconds)
            result = connection.execution_options(no_parameters=True).exec_driver_sql(query)
            if not result.returns_rows:
                raise _refusal("it returns no rows", seconds)
            names, rows = list(result.keys()), [tuple(row) for row in result.fetchmany(MAX_ROWS + 1)]
            result.close()
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            raise _refusal(str(error.orig).partition("\n")[0].rstrip("."), seconds) from None
        finally:
            connection.rollback()
    if len(rows) > MAX_ROWS:
        raise UsageError(f"The query gives over {MAX_ROWS:,} rows, which is the limit. Add a WHERE or a LIMIT.")
    return names, rows


def _refusal(cause: str, seconds: float) -> UsageError:
    if cause == "interrupted" or "statement timeout" in cause:
        return UsageError(f"The query took over {seconds:g} s. Narrow it, or raise --timeout.")
    return UsageError(f"The query failed: {cause}. Give one read-only SELECT, over {', '.join(VIEWS)}.")


def _lock_file(connection: sa.Connection, seconds: float) -> None:
    def authorise(action: int, subject: str | None, *_: object) -> int:
        # ATTACH and VACUUM INTO would create other files, and a pragma could lift `query_only`.
        is_pragma = action == sqlite3.SQLITE_PRAGMA and (subject or "").lower() not in _HARMLESS_PRAGMAS
        return sqlite3.SQLITE_DENY if is_pragma or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK

    connection.exec_driver_sql("PRAGMA query_only = ON")
    driver, deadline = connection.connection.driver_connection, time.monotonic() + seconds
    assert driver
    driver.set_authorizer(authorise)
    driver.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)


def _lock_server(connection: sa.Connection, seconds: float) -> None:
    connection.exec_driver_sql("SET TRANSACTION READ ONLY")
    connection.exec_driver_sql(f"SET LOCAL statement_timeout = {max(1, round(seconds * 1000))}")
    # The server accepts a cursor only for a single query, so no second statement can end this transaction.
    connection.execution_options(stream_results=True)
