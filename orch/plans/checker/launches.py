"""Races in scratch between one launch and a later one.

Every launch is alike, so one is enough to decide this: an event that knows of a rank's start comes
after everything that the rank knew at its previous exit.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

from orch.plans.checker.memory import Memory, Need, Reason
from orch.plans.checker.ordering import Ordering, Rules
from orch.plans.checker.trace import Event, Trace
from orch.plans.ir import USER_BUFFERS


class LaunchRaces(NamedTuple):
    unmet: list[Need]  # `earlier` is in the earlier launch
    if_resized: bool  # whether there are any once chunks lie elsewhere in the later launch


def launch_races(trace: Trace, memory: Memory) -> LaunchRaces:
    scratch = {cell: history for cell, history in memory.cells.items() if cell[1] not in USER_BUFFERS}
    if not scratch:
        return LaunchRaces([], False)
    ranks = trace.plan.ranks
    all_starts = (1 << ranks) - 1  # they are the first events
    starts_known: dict[Event, int] = {}
    exits, at_exit = set(trace.exits), []
    for event, known in Ordering(trace, memory, Rules()).knowledge():
        starts_known[event] = known & all_starts
        if event in exits:
            at_exit.append(known)

    @functools.lru_cache(1024)
    def over(starts: int, launches_back: int) -> int:
        known = 0
        for rank in range(ranks):
            known |= at_exit[rank] if starts >> rank & 1 else 0
        return known if launches_back == 1 else over(known & all_starts, launches_back - 1)

    distance = 2 if trace.plan.double_scratch else 1
    unmet = []
    users: dict[int, set[Event]] = defaultdict(set)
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
        for event, _ in history.accesses():
            last_uses[cell[0]] |= 1 << event.number
    if_resized = any(
        last_uses[owner] & ~over(starts, distance)
        for owner, writers in users.items()
        for starts in {starts_known[writer] for writer in writers}
    )
    return LaunchRaces(unmet, if_resized)
