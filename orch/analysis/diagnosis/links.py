"""Finds the sets of hosts that are bad by themselves: a pair, which is a link, or a node that ran alone."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

from orch.analysis.diagnosis.chance import at_least
from orch.analysis.diagnosis.evidence import Evidence, Hosts, Outcome, by_host, grouped

# The most chance that scattered trouble would hit some set as often, if that is bad in all or some of its trials.
_MOST_CHANCE_OF_ALL, _MOST_CHANCE_OF_SOME = 0.005, 0.003
_ASSUMED_PASSES, _ASSUMED_BAD = 50, 0.5  # so that a few runs give neither a rate of 0 nor a high one
# More bad links than both are scattered noise, or a fault of the fabric.
_MOST_LINKS, _MOST_SHARE_ON_ONE_RUN, _MOST_SHARE = 3, 0.02, 0.05


def bad_by_themselves(
    runs: Sequence[Evidence], history: Sequence[Evidence], trusts_one_run: bool
) -> dict[Hosts, list[Evidence]]:
    """Returns each set that it names, with its bad runs.

    The runs are all alone or all in pairs. `runs` are those that stand, and `history` has the replaced ones too.
    """
    by_hosts = grouped(runs, lambda each: each.hosts)
    if not any(each.is_bad for each in runs):
        return {}
    are_links = len(runs[0].hosts) == 2
    named = _bad_again_and_again(by_hosts, history, "failed")
    named |= _bad_again_and_again(by_hosts, history, "slow")
    if len(named) > (max(_MOST_LINKS, _MOST_SHARE * len(by_hosts)) if are_links else len(by_hosts) / 2):
        named = set()
    named |= set(_among_few_slow(runs, history, are_links, trusts_one_run))
    found = {hosts: [each for each in by_hosts[hosts] if each.is_bad] for hosts in sorted(named)}
    if not are_links:
        return found
    on_host = by_host(runs)
    return {
        hosts: shown for hosts, shown in found.items() if not any(_may_be_its_own(on_host[end], shown) for end in hosts)
    }


def _may_be_its_own(own: Sequence[Evidence], shown: Sequence[Evidence]) -> bool:
    """Says whether what looks like a link's fault may be that of the end whose runs these are."""
    tests, last = {each.test for each in shown}, shown[-1].round
    like = [each for each in own if each.test in tests and each.round >= last]
    bad_sets = {each.hosts for each in like if each.is_bad}
    # It is bad with each of several partners. Or it was bad with several, and has passed with others since.
    since = [each for each in like if each.round > last]
    has_recovered = bool(since) and not any(each.is_bad for each in since)
    return len(bad_sets) > 1 and (all(each.is_bad for each in like) or has_recovered)


def _among_few_slow(
    runs: Sequence[Evidence], history: Sequence[Evidence], are_links: bool, trusts_one_run: bool
) -> Iterator[Hosts]:
    """Yields the sets that are slow where few others are, or were in the same round."""

    def load(run: Evidence) -> Hashable:
        return run.test.width, run.test.backend == "cpu"

    slow_then = grouped((each for each in history if each.outcome == "slow"), lambda each: (load(each), each.round))
    for key, like in grouped((each for each in runs if each.speed), load).items():
        tested = len({each.hosts for each in like})
        few = max(_MOST_LINKS, _MOST_SHARE_ON_ONE_RUN * tested) if are_links else tested / 2
        slow = grouped((each for each in like if each.is_bad), lambda each: each.hosts)
        # A shared processor can spoil any one run.
        fewest = 1 if trusts_one_run and like[0].test.backend != "cpu" else 2
        for hosts, own in slow.items() if len(slow) <= few else ():
            if len(own) >= fewest and len({each.hosts for each in slow_then[key, own[-1].round]}) <= few:
                yield hosts


def _trials(own: Sequence[Evidence], fault: Outcome) -> list[tuple[Hashable, bool]]:
    """Returns each trial's width, and whether it showed the fault."""
    if fault == "failed":
        return [(each.test.width, each.outcome == fault) for each in own]
    # Traffic that slows one test of a pair slows those beside it too, so only repeats and other widths are new trials.
    trials: list[tuple[Hashable, bool]] = []
    for width, like in grouped((each for each in own if each.speed), lambda each: each.test.width).items():
        repeats = max(Counter(each.test for each in like if each.is_bad).values(), default=0)
        trials += [(width, True)] * repeats or [(width, False)]
    return trials


def _bad_again_and_again(
    by_hosts: dict[Hosts, list[Evidence]], history: Sequence[Evidence], fault: Outcome
) -> set[Hosts]:
    """Holds the sets that were bad twice or more against the rate among all the others."""
    trials = {hosts: _trials(own, fault) for hosts, own in by_hosts.items()}
    taken = {hosts for hosts, own in trials.items() if sum(is_bad for _, is_bad in own) >= 2}
    if not taken:
        return taken
    record = grouped((each for each in history if fault == "failed" or each.speed), lambda each: each.hosts)

    def tally(sets: Iterable[Hosts]) -> Counter[tuple[Hashable, bool]]:
        return Counter((each.test.width, each.outcome == fault) for hosts in sets for each in record[hosts])

    rest = tally(record.keys() - taken)

    def rate_at(width: Hashable) -> float:
        return (rest[width, True] + _ASSUMED_BAD) / (rest[width, True] + rest[width, False] + _ASSUMED_PASSES)

    def stands_out(hosts: Hosts) -> bool:
        # A repeat within a round was asked for because of the first failure, so no other trial had that chance.
        repeats = Counter((each.test, each.round) for each in by_hosts[hosts] if each.outcome == fault == "failed")
        for (test, _), count in repeats.items():
            tests = len({each.test for each in by_hosts[hosts]})
            if count > 1 and len(trials) * tests * rate_at(test.width) ** count < _MOST_CHANCE_OF_ALL:
                return True
        rates = [rate_at(width) for width, _ in trials[hosts]]
        bad = sum(is_bad for _, is_bad in trials[hosts])
        allowed = _MOST_CHANCE_OF_ALL if bad == len(rates) else _MOST_CHANCE_OF_SOME
        return len(trials) * at_least(bad, ([1 - rate, rate] for rate in rates)) < allowed

    while weak := {hosts for hosts in taken if not stands_out(hosts)}:
        taken -= weak
        rest += tally(weak)
    return taken
