"""Races in scratch between one launch and a later one.

Every launch is alike, so one is enough to decide this: an action that knows of a rank's start comes
after everything that the rank knew at its previous exit.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

from orch.plans.checker.memory import Memory, Need, Reason
from orch.plans.checker.ordering import Ordering, Rules
from orch.plans.checker.walk import Action, Walk
from orch.plans.ir import USER_BUFFERS


class LaunchRaces(NamedTuple):
    unmet: list[Need]  # `earlier` is in the earlier launch
    if_resized: bool  # whether there are any once chunks lie elsewhere in the later launch


def launch_races(walk: Walk, memory: Memory) -> LaunchRaces:
    scratch = {cell: history for cell, history in memory.cells.items() if cell[1] not in USER_BUFFERS}
    if not scratch:
        return LaunchRaces([], False)
    ranks = walk.plan.ranks
    all_starts = (1 << ranks) - 1  # they are the first actions
    starts_known: dict[Action, int] = {}
    exits, at_exit = set(walk.exits), []
    for action, known in Ordering(walk, memory, Rules()).knowledge():
        starts_known[action] = known & all_starts
        if action in exits:
            at_exit.append(known)

    @functools.lru_cache(1024)
    def over(starts: int, launches_back: int) -> int:
        known = 0
        for rank in range(ranks):
            known |= at_exit[rank] if starts >> rank & 1 else 0
        return known if launches_back == 1 else over(known & all_starts, launches_back - 1)

    distance = 2 if walk.plan.double_scratch else 1
    unmet = []
    users: dict[int, set[Action]] = defaultdict(set)
    for cell, history in scratch.items():
        for later in history.first_writers:
            known = over(starts_known[later], distance)
            users[cell[0]].add(later)
            unmet += [
                Need(Reason.CONFLICT, (earlier,), later, cell, stores, True)
                for earlier, stores in history.accesses()
                if not known >> earlier.number & 1
            ]
    last_uses: dict[int, int] = defaultdict(int)
    for cell, history in scratch.items():
        for action, _ in history.accesses():
            last_uses[cell[0]] |= 1 << action.number
    if_resized = any(
        last_uses[owner] & ~over(starts, distance)
        for owner, writers in users.items()
        for starts in {starts_known[writer] for writer in writers}
    )
    return LaunchRaces(unmet, if_resized)
