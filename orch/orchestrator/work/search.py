"""Turns what a caller wants tuned into searches, in a form that the queue can store."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from orch.db.creation import Subject
from orch.errors import OrchError, UsageError
from orch.options import as_list, make_geometry
from orch.orchestrator.placement import Placement
from orch.orchestrator.work.sweep import require_ranks, tuning_sizes
from orch.plans.collectives import COLLECTIVES, collective_name, collective_of
from orch.plans.formats.loader import PlanLike, as_plan, parse_plan
from orch.plans.ir import Plan
from orch.records import Settings, Trial
from orch.tuning.candidates import Candidate, Space, built_ins, candidates, label_plans
from orch.tuning.results import Tuning


class Search(NamedTuple):
    plans: dict[str, Plan]  # by label, all of one collective and rank count
    settings: Settings
    space: Space
    budget_s: float | None = None
    fresh: bool = False  # whether stored trials are measured again

    @property
    def first(self) -> Plan:
        return next(iter(self.plans.values()))

    def candidates(self, placement: Placement) -> list[Candidate]:
        for plan in self.plans.values():
            collective_of(plan)
        ranks_per_gpu = max(ranks for _, ranks in placement.seats) if placement.backend == "cuda" else None
        return candidates(self.plans, self.space, ranks_per_gpu)

    def tuning(self, setting: str, trials: list[Trial]) -> Tuning:
        sources = {plan.digest: plan.source for plan in self.plans.values()}
        return Tuning(self.first.collective, self.first.ranks, setting, trials, sources.__getitem__)


class _Stored(msgspec.Struct):
    plans: dict[str, tuple[bytes, str]]  # by label, each one's source and origin
    space: Space
    budget_s: float | None
    fresh: bool


def as_subject(search: Search) -> Subject:
    plans = {label: (plan.source, plan.origin) for label, plan in search.plans.items()}
    source = msgspec.msgpack.encode(_Stored(plans, search.space, search.budget_s, search.fresh))
    name = f"tune {search.first.collective}"
    return Subject(hashlib.sha256(source).hexdigest(), name, search.first.collective, search.first.ranks, name, source)


def from_source(source: bytes, settings: Settings) -> Search:
    stored = msgspec.msgpack.decode(source, type=_Stored)
    plans = {label: parse_plan(*plan) for label, plan in stored.plans.items()}
    return Search(plans, settings, stored.space, stored.budget_s, stored.fresh)


def validate_on(search: Search, placement: Placement) -> None:
    """Raises now what would otherwise fail the search when its turn came."""
    search.candidates(placement)
    tuning_sizes(search.first, search.settings, placement.backend)


def require_winner(tuning: Tuning) -> None:
    if not any(trial.time_us for trial in tuning.trials):
        raise OrchError("No candidate gave a right result, so there is no winner. Each trial has its reason.")


def make_space(threads: Any, split: Any, packet: Any, pattern: str | None) -> Space:
    return Space(
        [make_geometry(count, 1, "ll16").threads or 0 for count in as_list(threads)],
        [make_geometry(None, count, "ll16").split for count in as_list(split)],
        [make_geometry(None, 1, name).packet for name in as_list(packet)],
        pattern,
    )


def resolve_target(target: PlanLike, gpus: int | None) -> Plan | str:
    """A plan, or the name of a collective whose built-in algorithms are wanted."""
    if isinstance(target, str) and collective_name(target) in COLLECTIVES and not Path(target).is_file():
        return collective_name(target)
    if isinstance(target, str) and not os.path.lexists(target) and target.isalpha():
        raise UsageError(
            f"{target!r} is neither a file nor a collective. The collectives are {', '.join(COLLECTIVES)}."
        )
    plan = as_plan(target)
    require_ranks(plan, gpus)
    return plan


def make_searches(
    targets: Sequence[Plan | str],
    gpus: int | None,
    settings: Settings,
    space: Space,
    budget_s: float | None,
    fresh: bool,
) -> list[Search]:
    """Plans compete if they have the same collective and rank count."""
    if budget_s is not None and not budget_s > 0:
        raise UsageError(f"--budget is {budget_s:g}. Give a number of seconds above 0.")
    files: dict[tuple[str, int], list[Plan]] = defaultdict(list)
    named: dict[tuple[str, int], dict[str, Plan]] = {}
    for target in targets:
        if isinstance(target, Plan):
            files[target.collective, target.ranks].append(target)
        elif gpus is None:
            raise UsageError(f"Tuning the built-in algorithms of {target} needs a rank count. Add --gpus N.")
        else:
            named[target, gpus] = built_ins(target, gpus, settings.nodes or 1)
    contests = list(dict.fromkeys([*named, *files]))
    searches = []
    for contest in contests:
        plans = named.get(contest, {})
        known = {plan.digest for plan in plans.values()}
        plans |= label_plans((plan for plan in files[contest] if plan.digest not in known), taken=list(plans))
        searches.append(Search(plans, settings, space, budget_s and budget_s / len(contests), fresh))
    return searches
