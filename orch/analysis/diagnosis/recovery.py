"""Decides what newer runs say of older ones, so that a verdict is about now."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from datetime import datetime

from orch.analysis.diagnosis.chance import at_most
from orch.analysis.diagnosis.evidence import Evidence, grouped

_SIZE_THAT_FILLS_A_LINK = 64 << 20
_MOST_CHANCE = 0.02  # that a fault which is still there would let so many runs pass
_HIGHEST_RATE = 0.9  # at which a fault is taken to show, so that one pass never clears a node


def could_have_shown(later: Evidence, bad: Evidence) -> bool:
    """Says whether a run loaded its hosts enough to show what an earlier one showed."""
    if later.outcome == "void" or (bad.outcome == "slow" and later.outcome == "passed"):
        return False
    is_large_enough = later.is_bad or later.largest_size >= min(bad.largest_size, _SIZE_THAT_FILLS_A_LINK)
    return (
        is_large_enough
        and later.test.width >= bad.test.width
        and (len(later.hosts) > 1 or len(bad.hosts) == 1)
        and (later.test.backend != "cpu" or bad.test.backend == "cpu")
    )


class _Passes:
    """The tests that some hosts passed while a fault was there. Those are blind to it, so they cannot clear it."""

    def __init__(self, runs: Iterable[Evidence] = ()) -> None:
        self._variables: dict[Hashable, set[Hashable]] = defaultdict(set)  # by kind
        for each in runs:
            self.add(each)

    def add(self, run: Evidence) -> None:
        self._variables[run.test.kind].add(run.variables)

    def show_it_blind(self, run: Evidence, bad_runs: Collection[Evidence]) -> bool:
        same_kind = [bad for bad in bad_runs if bad.test.kind == run.test.kind]
        if not same_kind:
            return run.test.kind in self._variables
        # One test can take two paths, as with NCCL_IB_DISABLE.
        is_other_path = all(bad.variables not in (None, run.variables) for bad in same_kind)
        return is_other_path and run.variables in self._variables.get(run.test.kind, ())


def answers(evidence: Sequence[Evidence]) -> dict[int, Evidence]:
    """Returns, for each bad run whose hosts have since passed a test that would have shown it, the first such run."""
    found: dict[int, Evidence] = {}
    for own in grouped(evidence, lambda each: each.hosts).values():
        if not any(each.is_bad for each in own):
            continue
        # Runs of one test that went wrong in one way are answered together, by whatever answers the newest of them.
        waiting: dict[Hashable, list[Evidence]] = defaultdict(list)
        passes: dict[int, _Passes] = defaultdict(_Passes)  # by round
        for each in own:
            if not each.is_bad:
                passes[each.round].add(each)
            for key in [key for key, runs in waiting.items() if _answers(each, runs[-1], passes[runs[-1].round])]:
                found |= {bad.run_id: each for bad in waiting.pop(key)}
            if each.is_bad:
                waiting[each.test, each.outcome, each.variables].append(each)
    return found


def _answers(later: Evidence, bad: Evidence, beside_it: _Passes) -> bool:
    if later.is_bad:  # a test that is slow no longer fails
        return (later.outcome, bad.outcome, later.test) == ("slow", "failed", bad.test)
    return could_have_shown(later, bad) and not beside_it.show_it_blind(later, [bad])


def newest_passes(evidence: Iterable[Evidence]) -> set[int]:
    """Returns the runs that passed, and are the newest of their test on their hosts."""
    newest = {(each.test, each.variables, each.hosts): each for each in evidence if each.outcome != "void"}
    return {each.run_id for each in newest.values() if not each.is_bad}


def _like(shown: Sequence[Evidence], own: Sequence[Evidence]) -> list[Evidence]:
    """Returns those of a culprit's runs that bear on its fault. Wide jobs fail too often for other reasons."""
    is_small = any(len(each.hosts) <= 2 for each in shown)
    faults = {each.outcome for each in shown}
    like = [e for e in own if (len(e.hosts) <= 2 or not is_small) and (e.outcome in faults or not e.is_bad)]
    first, last = min(each.round for each in shown), max(each.round for each in shown)
    during = [each for each in like if first <= each.round <= last and each.outcome != "void"]
    passes = _Passes(each for each in during if not each.is_bad)
    examples = {(each.test.kind, each.variables): each for each in (*shown, *during) if each.is_bad}.values()
    return [each for each in like if each.is_bad or not passes.show_it_blind(each, examples)]


def rate_of(shown: Sequence[Evidence], own: Sequence[Evidence]) -> float:
    """Returns the share of bad runs among a culprit's own, in the kinds of test that show its fault."""
    kinds = {each.test.kind for each in _like(shown, shown)}
    return statistics.fmean(each.is_bad for each in _like(shown, own) if each.test.kind in kinds)


def passes_to_clear(rate: float) -> int:
    """Returns how many runs in a row must pass to clear a node that was bad at this rate."""
    return math.ceil(math.log(_MOST_CHANCE) / math.log1p(-min(rate, _HIGHEST_RATE)))


def round_of_recovery(shown: Sequence[Evidence], own: Sequence[Evidence]) -> int | None:
    """Returns the round from which a culprit's own runs are too good for the fault that `shown` speaks of.

    They are if so few bad ones would be unlikely at the earlier rate, or if a whole round's worth has passed.
    """
    first, examples = min(each.round for each in shown), {each.test.kind: each for each in shown}.values()
    since = [each for each in _like(shown, own) if each.round >= first]
    telling = [each for each in since if any(could_have_shown(each, bad) for bad in examples)]
    best: tuple[float, int] | None = None
    bad_before, before, largest_round = 0, 0, 2
    bad_after, after = sum(each.is_bad for each in telling), len(telling)
    for number, runs in grouped(telling, lambda each: each.round).items():
        if bad_before:
            rate = min(_HIGHEST_RATE, bad_before / before)
            chance = at_most(bad_after, after, rate)
            if (bad_after <= after * rate / 2 and chance <= _MOST_CHANCE) or (not bad_after and after >= largest_round):
                best = min(best or (chance, number), (chance, number))
        bad = sum(each.is_bad for each in runs)
        bad_before, before, bad_after, after = bad_before + bad, before + len(runs), bad_after - bad, after - len(runs)
        largest_round = max(largest_round, len(runs) if bad else 0)
    if not best:
        return None
    later = {each.test.kind: each for each in telling if each.round >= best[1] and not each.is_bad}.values()
    return best[1] if all(any(could_have_shown(each, bad) for each in later) for bad in examples) else None


def onset(shown: Sequence[Evidence], own: Sequence[Evidence]) -> datetime:
    """Returns the date of the first bad run in the latest stretch of rounds in which the culprit was bad."""
    kinds = {each.test.kind for each in _like(shown, shown)}
    telling = (each for each in _like(shown, own) if each.test.kind in kinds and each.outcome != "void")
    rounds = grouped(telling, lambda each: each.round)
    shares = {number: sum(each.is_bad for each in runs) / len(runs) for number, runs in rounds.items()}
    worst = max(shares.get(each.round, 0) for each in shown)
    stretch: list[Evidence] = []
    for number in sorted(rounds, reverse=True):
        if shares[number] >= worst / 2:
            stretch += rounds[number]
        elif stretch:
            break
    return min(each.date for each in stretch if each.is_bad)


def has_lapsed(run: Evidence, last_passes: Mapping[str, Iterable[Evidence]]) -> bool:
    """Says whether each of a run's hosts has passed in a later round. Wide jobs seldom meet the same hosts again."""

    def makes_up_for_it(later: Evidence) -> bool:
        return later.round > run.round and (later.test == run.test or could_have_shown(later, run))

    return all(any(map(makes_up_for_it, last_passes[host])) for host in run.hosts)


def has_one_off_slow_runs(evidence: Sequence[Evidence], answered: Collection[int]) -> bool:
    """Says whether single runs have been slow before and then passed, on hosts that had nothing else wrong."""
    slow = [each for each in evidence if each.outcome == "slow" and len(each.hosts) <= 2]
    sets_of: dict[tuple[str, int], set[Hashable]] = defaultdict(set)
    for each in slow:
        for host in each.hosts:
            sets_of[host, each.round].add(each.hosts)
    one_offs = [
        own
        for own in grouped(slow, lambda each: each.hosts).values()
        if len(own) == 1 and own[0].run_id in answered and all(len(sets_of[h, own[0].round]) == 1 for h in own[0].hosts)
    ]
    return len(one_offs) > 1
