"""Races in scratch between one launch and a later one.

Every launch is alike, so one is enough to decide this: an action that knows of a rank's start comes
after everything that the rank knew at its previous exit.

A relaxed signal or a packet shows that a store was issued, but not that it has landed. So a launch's last store to a
place must also be read by another block, or announced behind a fence, or made by a rank that is known to have exited.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orch.plans.checker.memory import History, Memory, Need, Reason
from orch.plans.checker.ordering import Ordering
from orch.plans.checker.walk import Action, Walk

Access = tuple[Action, bool]  # with whether it stores


class LaunchRaces(NamedTuple):
    unmet: list[Need]  # `earlier` is in the earlier launch
    unfenced: list[Need]  # orders between a store and a rank's exit that hold, but lack a fence
    if_resized: bool  # whether there are any of either once chunks lie elsewhere in the later launch


def launch_races(walk: Walk, memory: Memory, ordering: Ordering, behind_fences: Ordering) -> LaunchRaces:
    """`behind_fences` counts no relaxed signal and no packet as order."""
    scratch = list(memory.scratch())
    if not scratch:
        return LaunchRaces([], [], False)
    launches = _Launches(walk, ordering, behind_fences)
    unmet, unfenced = [], []
    # Each is by the rank that owns the scratch.
    last_uses: dict[int, dict[Action, bool]] = defaultdict(dict)
    unread_stores: dict[int, set[Action]] = defaultdict(set)
    openings: dict[int, set[int]] = defaultdict(set)
    for region, history in scratch:
        owner, accesses, unread = region[0] >> 2, history.accesses(), _unread_stores(history)
        last_uses[owner].update(accesses)
        if unread:
            unread_stores[owner].update(unread)
        found: dict[int, list[Access]] = {}
        for later in history.opening_writers:
            if (ranks := launches.exited_before(later)) not in found:
                found[ranks] = list(launches.unfinished(accesses, owner, ranks))
                for store in launches.unlanded(unread, ranks) if unread and not found[ranks] else ():
                    exit_after = launches.exit_that_follows(store, ranks)
                    unfenced.append(Need(Reason.NEXT_LAUNCH, (store,), exit_after, region, True))
            openings[owner].add(ranks)
            unmet += [Need(Reason.CONFLICT, (each,), later, region, stores, True) for each, stores in found[ranks][:1]]
    if_resized = any(
        launches.race_anywhere(list(last_uses[owner].items()), unread_stores[owner], owner, openings[owner])
        for owner in openings
    )
    return LaunchRaces(unmet, unfenced, if_resized)


def _unread_stores(history: History) -> list[Action]:
    """Returns the last stores to a run, unless another block's read shows that the only one has landed."""
    stores = list(history.writers.values())
    if len(stores) == 1 and stores[0] is history.earliest_writers[0]:
        for reader in history.readers.values():
            if reader.block_chain != stores[0].block_chain:
                return []
    return stores


class _Launches:
    """What a later launch knows of an earlier one. A set of ranks is a number with a bit for each."""

    def __init__(self, walk: Walk, ordering: Ordering, behind_fences: Ordering) -> None:
        self._walk, self._ordering, self._behind_fences = walk, ordering, behind_fences
        self._started, self._exits = ordering.across_launches()
        self._exited: dict[int, int] = {}

    def exited_before(self, action: Action) -> int:
        """Returns the ranks that it knows to have left the last launch that used the same scratch."""
        starts = self._started[action]
        if not self._walk.plan.double_scratch:
            return starts
        if starts not in self._exited:
            ranks = 0
            for rank in _ranks_in(starts):
                if (ranks := ranks | self._exits[rank].started).bit_count() == len(self._exits):
                    break
            self._exited[starts] = ranks
        return self._exited[starts]

    def unfinished(self, accesses: list[Access], owner: int, exited: int) -> Iterator[Access]:
        """Yields the accesses that may be yet to come, although these ranks have exited."""
        knows, exits = self._ordering.knows, self._exits
        for action, stores in accesses:
            if exited >> action.rank & 1 and not action.port:
                continue
            if exited >> owner & 1 and knows(exits[owner], action):
                continue
            if not any(knows(exits[rank], action) for rank in _ranks_in(exited)):
                yield action, stores

    def unlanded(self, stores: Iterable[Action], exited: int) -> Iterator[Action]:
        """Yields the stores that may still be on their way, although these ranks have exited."""
        for store in stores:
            if not exited >> store.rank & 1:
                _, exits = self._behind_fences.across_launches()
                if not any(self._behind_fences.knows(exits[rank], store) for rank in _ranks_in(exited)):
                    yield store

    def exit_that_follows(self, action: Action, exited: int) -> Action:
        """One of these ranks must know of the action when it exits."""
        knowing = (rank for rank in _ranks_in(exited) if self._ordering.knows(self._exits[rank], action))
        return self._walk.exits[next(knowing)]

    def race_anywhere(self, uses: list[Access], unread: set[Action], owner: int, openings: set[int]) -> bool:
        """Whether a later launch, storing anywhere in a rank's scratch, could race with these last uses of it."""
        beyond_owner = uses
        if len(openings) > 1:
            beyond_owner = [use for use in uses if not self._ordering.knows(self._exits[owner], use[0])]
        return any(
            any(self.unfinished(beyond_owner if exited >> owner & 1 else uses, owner, exited))
            or any(self.unlanded(unread, exited))
            for exited in openings
        )


def _ranks_in(bits: int) -> Iterator[int]:
    while bits:
        yield (rank := bits.bit_length() - 1)
        bits ^= 1 << rank
