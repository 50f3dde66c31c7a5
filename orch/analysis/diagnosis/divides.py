"""Finds groups of nodes that are fast among themselves and bad with each other. No one node is to blame for that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orch.analysis.diagnosis.evidence import Evidence, Hosts, grouped

_FEWEST_ACROSS = 4


class Divide(NamedTuple):
    sides: list[list[str]]  # the largest first
    across: list[Evidence]

    def is_crossed_by(self, hosts: Hosts) -> bool:
        return sum(not set(hosts).isdisjoint(side) for side in self.sides) > 1


def find_divide(runs: Sequence[Evidence]) -> Divide | None:
    """Looks among the pairs of one test, oldest first."""
    pairs = grouped(runs, lambda each: each.hosts)
    side_of = {host: [host] for hosts in pairs for host in hosts}
    for hosts in (hosts for hosts, own in pairs.items() if not own[-1].is_bad):
        smaller, larger = sorted((side_of[host] for host in hosts), key=len)
        if smaller is not larger:
            larger += smaller
            side_of |= dict.fromkeys(smaller, larger)
    sides = [sorted(side) for host, side in side_of.items() if len(side) > 1 and side[0] == host]
    across = [(a, b) for a, b in pairs if side_of[a] is not side_of[b] and min(len(side_of[a]), len(side_of[b])) > 1]
    possible = math.comb(sum(map(len, sides)), 2) - sum(math.comb(len(side), 2) for side in sides)
    if len(across) < max(_FEWEST_ACROSS, possible / 2):  # a few bad pairs can cut up a sparse survey
        return None
    shown = [each for pair in across for each in pairs[pair] if each.is_bad]
    slow = [each for each in shown if each.outcome == "slow"]
    return Divide(sorted(sides, key=lambda side: (-len(side), side)), slow if 2 * len(slow) > len(shown) else shown)
