"""Which runs `runs` lists and `prune` removes."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from orch.errors import UsageError

Moment = str | date | timedelta
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_moment(moment: Moment) -> datetime:
    """An age such as 7d, or a date and time, which is local unless it names a zone."""
    try:
        if isinstance(moment, timedelta):
            return datetime.now(UTC) - moment
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", str(moment).strip().lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        return datetime.fromisoformat(str(moment).strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise UsageError(
            f"{moment!r} is not a time. Give an age such as 30m, 12h, 7d or 2w, or a date such as 2026-01-31."
        ) from None


class Filters(NamedTuple):
    plan: str | None = None
    collective: str | None = None
    ranks: int | None = None
    backend: str | None = None
    gpu: str | None = None
    host: str | None = None
    state: str | None = None
    tag: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    kind: str | None = None
    id: int | None = None
    user: str | None = None
