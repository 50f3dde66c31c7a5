"""Decides what newer runs say of older ones, so that a verdict is about now."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from datetime import datetime

from orch.analysis.diagnosis.chance import at_most
from orch.analysis.diagnosis.evidence import Evidence, Test, grouped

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


def answers(evidence: Sequence[Evidence]) -> dict[int, Evidence]:
    """Returns, for each bad run whose hosts have since passed a test that would have shown it, the first such run."""
    found: dict[int, Evidence] = {}
    for own in grouped(evidence, lambda each: each.hosts).values():
        # Runs of one test that went wrong in one way are answered together, by whatever answers the newest of them.
        waiting: dict[tuple[Test, str], list[Evidence]] = defaultdict(list)
        passed_kinds: dict[int, set[Hashable]] = defaultdict(set)  # by round
        for each in own:
            if each.is_bad:
                answered = [(each.test, "failed")] if each.outcome == "slow" else []  # at least it no longer fails
                waiting[each.test, each.outcome].append(each)
            else:
                answered = [key for key, runs in waiting.items() if _answers(each, runs[-1], passed_kinds)]
                passed_kinds[each.round].add(each.test.kind)
            for key in answered:
                found |= {bad.run_id: each for bad in waiting.pop(key, ())}
    return found


def _answers(passed: Evidence, bad: Evidence, passed_kinds: Mapping[int, Collection[Hashable]]) -> bool:
    """A kind of test that passed in the same round as the bad run is blind to that fault."""
    is_blind = passed.round == bad.round or passed.test.kind in passed_kinds.get(bad.round, ())
    return (passed.test.kind == bad.test.kind or not is_blind) and could_have_shown(passed, bad)


def newest_passes(evidence: Iterable[Evidence]) -> set[int]:
    """Returns the runs that passed, and are the newest of their test on their hosts."""
    newest = {(each.test, each.hosts): each for each in evidence if each.outcome != "void"}
    return {each.run_id for each in newest.values() if not each.is_bad}


def _like(shown: Sequence[Evidence], own: Sequence[Evidence]) -> list[Evidence]:
    """Returns those of a culprit's runs that bear on its fault. Wide jobs fail too often for other reasons."""
    is_small = any(len(each.hosts) <= 2 for each in shown)
    faults = {each.outcome for each in shown}
    return [e for e in own if (len(e.hosts) <= 2 or not is_small) and (e.outcome in faults or not e.is_bad)]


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
    own, kinds = _like(shown, own), {each.test.kind for each in shown}
    first, last = min(each.round for each in shown), max(each.round for each in shown)
    during = [each for each in own if first <= each.round <= last]
    blind = {each.test.kind for each in during} - {each.test.kind for each in during if each.is_bad} - kinds
    examples = {each.test.kind: each for each in shown}.values()
    since = [each for each in own if each.round >= first and each.test.kind not in blind]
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


def has_lapsed(run: Evidence, passed_in: dict[str, int]) -> bool:
    """Says whether each of a run's hosts has passed in a later round. Wide jobs seldom meet the same hosts again."""
    return all(passed_in.get(host, 0) > run.round for host in run.hosts)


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
