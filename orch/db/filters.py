"""Which runs `runs` lists and `prune` removes."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple, get_args

import sqlalchemy as sa

from orch.db.database import LARGEST_INTEGER
from orch.db.tables import AnyText, plans, runs, tags
from orch.errors import UsageError
from orch.plans.collectives import collective_name
from orch.records import State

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


def tagged(tag: str) -> sa.ColumnElement[bool]:
    return runs.c.id.in_(sa.select(tags.c.run_id).where(tags.c.tag == tag))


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

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        """On the `runs` table alone."""
        if self.state is not None and self.state.lower() not in get_args(State):
            raise UsageError(f"{self.state!r} is not a state. Use one of {', '.join(get_args(State))}.")
        found: list[sa.ColumnElement[bool]] = [
            runs.c[name] == value.lower() for name in ("backend", "state") if (value := getattr(self, name)) is not None
        ]
        if of_plan := self._plan_conditions():
            found.append(runs.c.plan_digest.in_(sa.select(plans.c.digest).where(*of_plan)))
        if self.gpu is not None:
            found.append(runs.c.gpu_models.icontains(self.gpu, autoescape=True))
        if self.host is not None:
            hosts = sa.type_coerce(" " + runs.c.hosts + " ", AnyText)
            # A short name also finds the same name with its domain.
            found.append(sa.or_(*(hosts.icontains(f" {self.host}{end}", autoescape=True) for end in " .")))
        if self.tag is not None:
            found.append(tagged(self.tag))
        if self.since is not None:
            found.append(runs.c.created_at >= parse_moment(self.since))
        if self.until is not None:
            found.append(runs.c.created_at < parse_moment(self.until))
        return found

    def _plan_conditions(self) -> list[sa.ColumnElement[bool]]:
        found: list[sa.ColumnElement[bool]] = []
        if self.plan is not None:
            is_digest = re.fullmatch("[0-9a-f]{8,64}", self.plan)
            found.append(
                (plans.c.name == self.plan) | (plans.c.digest.startswith(self.plan) if is_digest else sa.false())
            )
        if self.collective is not None:
            found.append(plans.c.collective == collective_name(self.collective))
        if self.ranks is not None:
            found.append(plans.c.ranks == max(0, min(self.ranks, LARGEST_INTEGER)))
        return found
