"""Finds the fewest nodes and links that explain the runs that failed or were slow."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from orch.analysis.diagnosis.evidence import Evidence, Hosts

K = TypeVar("K", bound=Hashable)
_MOST_CHANCE = 0.01  # that scattered trouble would single out some node
_MOST_CHANCE_OF_A_MINORITY = 1e-4  # for a node that is bad with no more than half of its partners
_FEWEST_OF_A_MINORITY = 4
_MOST_LINKS, _MOST_SHARE_OF_LINKS = 3, 0.02  # at one width. More than both is scattered noise, or the fabric itself


class Divide(NamedTuple):
    """Groups of nodes that are fast among themselves and slow with each other. No one node is to blame."""

    sides: list[list[str]]
    across: list[Evidence]


class Blame(NamedTuple):
    by_culprit: dict[Hosts, list[Evidence]]  # one host is a node, and two are a link
    divides: list[Divide]
    unexplained: list[Evidence]


def grouped(evidence: Iterable[Evidence], key: Callable[[Evidence], K]) -> dict[K, list[Evidence]]:
    groups = defaultdict(list)
    for each in evidence:
        groups[key(each)].append(each)
    return groups


def _by_hosts(evidence: Iterable[Evidence]) -> dict[Hosts, list[Evidence]]:
    return grouped(evidence, lambda each: each.hosts)


def _is_mostly_bad(runs: Sequence[Evidence]) -> bool:
    return 2 * sum(each.is_bad for each in runs) > len(runs)


def _chance(bad: int, tried: int, rate: float) -> float:
    """Of at least so many bad ones, if each is bad at this rate."""
    if rate in (0, 1):
        return rate
    whole = math.lgamma(tried + 1)
    return sum(
        math.exp(
            whole
            - math.lgamma(k + 1)
            - math.lgamma(tried - k + 1)
            + k * math.log(rate)
            + (tried - k) * math.log1p(-rate)
        )
        for k in range(bad, tried + 1)
    )


def _divide(runs: Sequence[Evidence]) -> Divide | None:
    """Among the pairs of one test."""
    pairs = {hosts: own for hosts, own in _by_hosts(runs).items() if len(hosts) == 2}
    side_of = {host: [host] for hosts in pairs for host in hosts}
    for hosts in (hosts for hosts, own in pairs.items() if not _is_mostly_bad(own)):
        smaller, larger = sorted((side_of[host] for host in hosts), key=len)
        if smaller is not larger:
            larger += smaller
            side_of |= dict.fromkeys(smaller, larger)
    sides = sorted(sorted(side) for host, side in side_of.items() if len(side) > 1 and side[0] == host)
    across = [(a, b) for a, b in pairs if side_of[a] is not side_of[b] and min(len(side_of[a]), len(side_of[b])) > 1]
    possible = math.comb(sum(map(len, sides)), 2) - sum(math.comb(len(side), 2) for side in sides)
    if len(across) < max(_FEWEST_OF_A_MINORITY, possible / 2):  # a few bad pairs can cut up a sparse survey
        return None
    shown = [each for pair in across for each in pairs[pair] if each.is_bad]
    slow = [each for each in shown if each.speed is not None]
    return Divide(sides, slow if 2 * len(slow) > len(shown) else shown)


def _common_nodes(is_bad: dict[Hosts, bool]) -> list[str]:
    """Takes out the worst node with its runs, again and again, and then holds each against what is left."""
    left, with_node = dict(is_bad), defaultdict(list)
    for hosts in left:
        for host in hosts:
            with_node[host].append(hosts)
    tried = Counter({host: len(sets) for host, sets in with_node.items()})
    bad = Counter(host for hosts, was_bad in left.items() if was_bad for host in hosts)
    taken: list[tuple[str, int, int]] = []
    while candidates := [h for h, n in bad.items() if n >= _FEWEST_OF_A_MINORITY or (n >= 2 and 2 * n > tried[h])]:
        worst = max(candidates, key=lambda host: (bad[host] / tried[host], bad[host], host))
        taken.append((worst, bad[worst], tried[worst]))
        for hosts in (hosts for hosts in with_node[worst] if hosts in left):
            tried.subtract(hosts)
            bad.subtract(hosts if left.pop(hosts) else ())
    rest_bad, rest = sum(left.values()), len(left)
    while taken:
        _, last_bad, last_tried = taken[-1]
        allowed = _MOST_CHANCE if 2 * last_bad > last_tried else _MOST_CHANCE_OF_A_MINORITY
        if rest and len(with_node) * _chance(last_bad, last_tried, rest_bad / rest) < allowed:
            break
        taken.pop()
        rest_bad, rest = rest_bad + last_bad, rest + last_tried
    is_crowd = len(taken) > max(2, len(with_node) / 4)  # as one side of a divide is, when noise has blurred that
    return [host for host, was_bad, of in taken if not is_crowd or was_bad == of]


def _bad_nodes(evidence: Sequence[Evidence]) -> Iterator[tuple[str, list[Evidence]]]:
    """A node can be slow in one test, and fail now in one and now in another."""
    for runs in grouped(evidence, lambda each: each.test).values():
        for host in _common_nodes({hosts: _is_mostly_bad(own) for hosts, own in _by_hosts(runs).items()}):
            yield host, [each for each in runs if each.is_bad and host in each.hosts]
    failed = {hosts: any(each.speed is None for each in own) for hosts, own in _by_hosts(evidence).items()}
    for host in _common_nodes(failed):
        yield host, [each for each in evidence if each.speed is None and host in each.hosts]


def _bad_by_themselves(evidence: Sequence[Evidence]) -> Iterator[tuple[Hosts, list[Evidence]]]:
    """Links, or nodes that ran alone. What only one failure speaks against is let go."""
    passing = {each.test for each in evidence if not each.is_bad}
    usable = [each for each in evidence if each.test in passing]
    bad_widths: dict[Hosts, list[bool]] = defaultdict(list)  # for each, whether few others are bad there
    for runs in grouped(usable, lambda each: each.test.width).values():
        tested = _by_hosts(runs)
        bad = [hosts for hosts, own in tested.items() if _is_mostly_bad(own)]
        for hosts in bad:
            bad_widths[hosts].append(
                len(hosts) == 1 or len(bad) <= max(_MOST_LINKS, _MOST_SHARE_OF_LINKS * len(tested))
            )
    for hosts, own in _by_hosts(usable).items():
        shown, widths = [each for each in own if each.is_bad], bad_widths[hosts]
        failures = sum(each.speed is None for each in shown)
        is_persistent = len(widths) >= 2 and len(widths) == len({each.test.width for each in own})
        is_steady = own[0].test.backend != "cpu" or len(shown) > 1  # a shared processor can spoil any one run
        if failures >= 2 or is_persistent or (any(widths) and len(shown) > failures and is_steady):
            yield hosts, shown


def blame(evidence: Sequence[Evidence]) -> Blame:
    divides = list(filter(None, map(_divide, grouped(evidence, lambda each: each.test).values())))
    across = {each.run_id for divide in divides for each in divide.across}
    evidence = [each for each in evidence if each.run_id not in across]
    found: dict[Hosts, dict[int, Evidence]] = defaultdict(dict)

    def charge(culprit: Hosts, shown: Iterable[Evidence]) -> None:
        found[culprit] |= {each.run_id: each for each in shown}

    for hosts, shown in _bad_by_themselves([each for each in evidence if len(each.hosts) == 1]):
        charge(hosts, shown)
    for host, shown in _bad_nodes([each for each in evidence if len(each.hosts) > 1]):
        charge((host,), shown)
    # Where a node is known to be bad, or bad even alone, its runs say nothing of its links.
    spoilt = {(host, each.test.width) for (host,), shown in found.items() for each in shown.values()}
    spoilt |= {(host, 0) for (host,), shown in found.items() if any(len(e.hosts) == 1 for e in shown.values())}
    rest = []
    for each in evidence:
        if not (culprits := [h for h in each.hosts if (h, each.test.width) in spoilt or (h, 0) in spoilt]):
            rest.append(each)
        for host in culprits if each.is_bad else ():
            charge((host,), [each])
    for hosts, shown in _bad_by_themselves([each for each in rest if len(each.hosts) == 2]):
        charge(hosts, shown)
    explained = {run_id for shown in found.values() for run_id in shown}
    repeated = grouped(rest, lambda each: (each.hosts, each.test)).values()
    unexplained = [
        each
        for runs in repeated
        if _is_mostly_bad(runs)
        for each in runs
        if each.is_bad and each.run_id not in explained
    ]
    return Blame({culprit: sorted(shown.values()) for culprit, shown in found.items()}, divides, sorted(unexplained))
