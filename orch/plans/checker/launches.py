"""Races in scratch between one launch and a later one.

Every launch is alike, so one is enough to decide this: an action that knows of a rank's start comes
after everything that the rank knew at its previous exit.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from orch.plans.checker.memory import Memory, Need, Reason
from orch.plans.checker.ordering import Ordering
from orch.plans.checker.walk import Action, Walk


class LaunchRaces(NamedTuple):
    unmet: list[Need]  # `earlier` is in the earlier launch
    if_resized: bool  # whether there are any once chunks lie elsewhere in the later launch


def _ranks_in(bits: int) -> Iterator[int]:
    while bits:
        yield (rank := bits.bit_length() - 1)
        bits ^= 1 << rank


def launch_races(walk: Walk, memory: Memory, ordering: Ordering) -> LaunchRaces:
    scratch = list(memory.scratch())
    if not scratch:
        return LaunchRaces([], False)
    started, exits = ordering.across_launches()

    @functools.cache
    def exited(starts: int) -> int:
        """The ranks known to have left the last launch that used the same scratch."""
        if not walk.plan.double_scratch:
            return starts
        ranks = 0
        for rank in _ranks_in(starts):
            if (ranks := ranks | exits[rank].started).bit_count() == len(exits):
                break
        return ranks

    def unfinished(accesses: list[tuple[Action, bool]], owner: int, ranks: int) -> Iterator[tuple[Action, bool]]:
        for action, stores in accesses:
            if ranks >> action.rank & 1 and not action.port:
                continue
            if ranks >> owner & 1 and ordering.knows(exits[owner], action):
                continue
            if not any(ordering.knows(exits[rank], action) for rank in _ranks_in(ranks)):
                yield action, stores

    unmet = []
    last_uses: dict[int, dict[Action, bool]] = defaultdict(dict)
    openings: dict[int, set[int]] = defaultdict(set)
    for region, history in scratch:
        owner, accesses = region[0] >> 2, history.accesses()
        last_uses[owner].update(accesses)
        found: dict[int, list[tuple[Action, bool]]] = {}
        for later in history.opening_writers:
            if (ranks := exited(started[later])) not in found:
                found[ranks] = list(unfinished(accesses, owner, ranks))
            openings[owner].add(ranks)
            unmet += [Need(Reason.CONFLICT, (each,), later, region, stores, True) for each, stores in found[ranks][:1]]

    def races_if_resized(owner: int) -> bool:
        uses = list(last_uses[owner].items())
        if len(openings[owner]) == 1:
            return any(unfinished(uses, owner, *openings[owner]))
        beyond_owner = [use for use in uses if not ordering.knows(exits[owner], use[0])]
        return any(
            any(unfinished(beyond_owner if ranks >> owner & 1 else uses, owner, ranks)) for ranks in openings[owner]
        )

    return LaunchRaces(unmet, any(map(races_if_resized, openings)))
