"""Which database is meant, and how to name it without its password."""

import os
from pathlib import Path

import sqlalchemy as sa

from orch.errors import UsageError
from orch.home import orch_home

Location = str | os.PathLike[str] | None
_ADVICE = "Give a file's path, or a URL such as sqlite:////data/orch.db or postgresql://USER@HOST/NAME."


def resolve(location: Location) -> sa.URL:
    """No error quotes the text, which may hold a password."""
    text = os.fspath(location or os.environ.get("ORCH_DB_URL") or orch_home() / "orch.db").strip()
    unparsed = UsageError(f"The database URL cannot be parsed. In a password, write @ as %40. {_ADVICE}")
    if "://" not in text and (text.lower().startswith(("postgres:", "postgresql:")) or "password=" in text):
        raise unparsed
    try:
        url = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        raise unparsed from None
    backend = url.get_backend_name().lower()
    if backend in ("postgres", "postgresql"):
        if "@" in f"{url.host}{url.database}":  # the rest of a password
            raise unparsed
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise UsageError(f"{backend} databases are not supported. {_ADVICE}")
    if url.database in (None, "", ":memory:"):
        raise UsageError(f"A database in memory would forget every run. {_ADVICE}")
    return url.set(drivername="sqlite", database=str(Path(url.database or "").expanduser().absolute()))


def public_name(url: sa.URL) -> str:
    if url.drivername == "sqlite":
        return str(url.database)
    return sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database).render_as_string()
