"""The pairs of each width as a matrix, for the terminal and for reports."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from orch.analysis.diagnosis.blame import grouped
from orch.analysis.diagnosis.evidence import Evidence, Hosts


class Square(NamedTuple):
    state: Literal["normal", "slow", "failed", "passed", "missing"]  # "passed" has no like runs to be judged by
    speed: float | None = None


class Matrix(NamedTuple):
    title: str
    hosts: list[str]
    rows: list[list[Square]]  # the diagonal has each node alone


def _square(runs: Sequence[Evidence]) -> Square:
    if any(each.speed is None for each in runs):
        return Square("failed")
    if not (speeds := [each.speed for each in runs if each.speed and not math.isnan(each.speed)]):
        return Square("passed" if runs else "missing")
    return Square("slow" if any(each.is_bad for each in runs) else "normal", min(speeds))


def matrices(evidence: Sequence[Evidence]) -> list[Matrix]:
    """Each square has the worst of its runs."""
    pairs = [each for each in evidence if len(each.hosts) == 2]
    alone: dict[Hosts, list[Evidence]] = grouped(
        (e for e in evidence if e.test.nodes == 1), lambda each: each.hosts * 2
    )
    hosts, found = sorted({host for each in pairs for host in each.hosts}), []
    for (_, title), runs in sorted(grouped(pairs, lambda each: (each.test.width, each.test.breadth)).items()):
        squares = {pair: _square(own) for pair, own in (grouped(runs, lambda each: each.hosts) | alone).items()}
        rows = [[squares.get((min(a, b), max(a, b)), Square("missing")) for b in hosts] for a in hosts]
        found.append(Matrix(title, hosts, rows))
    return found
