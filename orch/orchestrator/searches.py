"""Turns what a caller wants tuned into searches."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orch.errors import UsageError
from orch.options import as_list, make_geometry
from orch.orchestrator.request import require_ranks
from orch.orchestrator.tuner import Search
from orch.plans.candidates import Space, built_ins, label_plans
from orch.plans.collectives import COLLECTIVES, collective_name
from orch.plans.ir import Plan
from orch.plans.loader import PlanLike, as_plan
from orch.records import Settings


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
