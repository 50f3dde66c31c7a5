"""Connections to a SQLite file, which wait while it is locked, and still read it when nothing can be written."""

import logging
import math
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from orch.home import orch_home, private_home

T = TypeVar("T")
_logger = logging.getLogger(__name__)
_TRY_SECONDS = 0.2  # SQLite cannot be interrupted while it waits, so it is asked for many short waits
_QUIET_SECONDS = 5
# Even a reader of a file with a write-ahead log first creates that log and an index of it, beside the file.
_CANNOT_CREATE_LOG = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR_SHMOPEN,
    sqlite3.SQLITE_IOERR_SHMSIZE,
    sqlite3.SQLITE_READONLY_DIRECTORY,
)


def prepare(path: Path) -> None:
    """Creates the file's folder. A new file in orch's home is private, and one elsewhere follows the umask."""
    if path.parent != orch_home():
        path.parent.mkdir(parents=True, exist_ok=True)
        return
    private_home()
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # SQLite gives its log and index the same mode


def connect(path: Path) -> "WaitingConnection":
    """Returns a connection that can only read if the disk is full or the folder cannot be written."""
    try:
        return _open(path, "mode=rwc")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode not in _CANNOT_CREATE_LOG or not os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise
    log, index = (Path(f"{path.resolve()}-{suffix}") for suffix in ("wal", "shm"))
    if log.exists() and (index.exists() or log.stat().st_size):
        # SQLite then builds an index in memory, and so sees the commits that are only in the log.
        return _open(path, "mode=ro&readonly_shm=1")
    return _open(path, "immutable=1")  # nobody has the file open, and it holds every commit


def explain(error: BaseException | None) -> str:
    """Returns the cause of a failure, in words that fit a connection from `connect`."""
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY:
        return "it can only be read, since its disk is full, or the file or its folder is read-only"
    return str(error)


def _open(path: Path, parameters: str) -> "WaitingConnection":
    uri = f"{path.as_uri()}?{parameters}"
    connection = sqlite3.connect(
        uri, timeout=_TRY_SECONDS, uri=True, check_same_thread=False, factory=WaitingConnection
    )
    connection.path = path
    try:
        connection.cursor().execute("PRAGMA schema_version").close()  # the first read opens the log
    except BaseException:
        connection.close()
        raise
    return connection


class WaitingConnection(sqlite3.Connection):
    """Repeats a statement that found the file locked. Such a statement has changed nothing."""

    path: Path
    patience_s = math.inf

    def once_unlocked(self, statement: Callable[[], T]) -> T:
        started, has_warned = time.monotonic(), False
        while True:
            try:
                return statement()
            except sqlite3.OperationalError as error:
                waited = time.monotonic() - started
                code = getattr(error, "sqlite_errorcode", None)
                if code not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_BUSY_RECOVERY) or waited >= self.patience_s:
                    raise
            if waited > _QUIET_SECONDS and not has_warned:
                _logger.warning("Waiting for the database %s, which another process has locked.", self.path)
                has_warned = True
            time.sleep(0.01)  # SQLite refuses some statements without waiting at all

    def cursor(self) -> "WaitingCursor":  # type: ignore[override]
        return super().cursor(WaitingCursor)

    def commit(self) -> None:
        self.once_unlocked(super().commit)

    def close(self) -> None:
        # The traceback of an interrupted statement holds its cursor, and that would keep the lock beyond the close.
        with suppress(sqlite3.Error):
            self.rollback()
        super().close()


class WaitingCursor(sqlite3.Cursor):
    connection: WaitingConnection

    def execute(self, *arguments: Any) -> Self:
        return self.connection.once_unlocked(partial(super().execute, *arguments))

    def executemany(self, *arguments: Any) -> Self:
        """Only the first row can meet a lock, since the transaction holds the file from then on."""
        return self.connection.once_unlocked(partial(super().executemany, *arguments))
