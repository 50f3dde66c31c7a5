"""Decides whether a call runs on orch, from what all ranks share, and counts where calls ran."""

from collections import Counter as Tally
from typing import Any, NamedTuple

from orch.plans.lowering.program import reached_by_peers
from orch.tuning.choosing import Policy
from orch.tuning.untuned import Situation, untuned_choice


class Route(NamedTuple):
    collective: str
    on_orch: bool
    why: str


taken: Tally[Route] = Tally()


def route_for(call: Situation, dtype: str, policy: Policy, always: bool) -> Route:
    if tuned := policy.tuned(call, dtype):
        return Route(call.collective, not tuned.plan.nccl, "NCCL won its tuning" if tuned.plan.nccl else "it was tuned")
    if always:
        return Route(call.collective, True, "ORCH_TORCH_ALWAYS is set")
    if call.ranks == 1:
        return Route(call.collective, False, "the group has one rank")
    if len(set(call.islands)) > 1:
        return untuned_across_islands(call.collective)
    plan = untuned_choice(call).plan
    if reached_by_peers(plan, plan.transfers) <= call.reachable:
        return Route(call.collective, True, "it needs no copy")
    return Route(call.collective, False, "it would need copies, and was not tuned")


def untuned_across_islands(collective: str) -> Route:
    return Route(collective, False, "it would be copied between islands, and was not tuned")


def calls() -> dict[str, Any]:
    """How many of this process's calls ran on "orch" and on "fallback". "why" lists them by collective and reason.

    A call in a CUDA graph counts once, when it is captured.
    """
    why = [
        {
            "collective": route.collective,
            "on": "orch" if route.on_orch else "fallback",
            "why": route.why,
            "calls": count,
        }
        for route, count in taken.most_common()
    ]
    on_orch = sum(count for route, count in taken.items() if route.on_orch)
    return {"orch": on_orch, "fallback": taken.total() - on_orch, "why": why}
