"""The pairs of each width as a matrix, for the terminal and for reports."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from orch.analysis.diagnosis.blame import Blame
from orch.analysis.diagnosis.evidence import Evidence, grouped


class Square(NamedTuple):
    state: Literal["normal", "slow", "failed", "passed", "missing"]  # "passed" has no like runs to be judged by
    speed: float | None = None


class Matrix(NamedTuple):
    title: str
    hosts: list[str]
    rows: list[list[Square]]  # the diagonal has each node alone
    group_starts: list[int]  # where the fabric is divided, the position of each group's first host but the first's


def _square(runs: Sequence[Evidence]) -> Square:
    newest = list({(each.test, each.variables): each for each in runs}.values())
    if any(each.outcome == "failed" for each in newest):
        return Square("failed")
    if not (speeds := [each.speed for each in newest if each.speed]):
        return Square("passed")
    return Square("slow" if any(each.is_bad for each in newest) else "normal", min(speeds))


def matrices(blamed: Blame) -> list[Matrix]:
    """Each square has the worst of its tests, as they stand now. A test that fails everywhere would hide the rest."""
    broken = {each.run_id for runs in blamed.everywhere for each in runs if each.outcome == "failed"}
    shown = [each for each in blamed.standing if each.run_id not in broken]
    pairs = [each for each in shown if len(each.hosts) == 2]
    alone = grouped((each for each in shown if each.test.nodes == 1), lambda each: each.hosts * 2)
    hosts, found = {host for each in pairs for host in each.hosts}, []
    for (width, title), runs in sorted(grouped(pairs, lambda each: (each.test.width, each.test.breadth)).items()):
        sides = next((each.sides for each in blamed.divides if each.across[0].test.width == width), [])
        groups = [*([h for h in side if h in hosts] for side in sides), sorted(hosts.difference(*sides))]
        ordered = [host for group in groups for host in group]
        starts = [ordered.index(group[0]) for group in groups[1:] if group]
        squares = {pair: _square(own) for pair, own in (grouped(runs, lambda each: each.hosts) | alone).items()}
        rows = [[squares.get((min(a, b), max(a, b)), Square("missing")) for b in ordered] for a in ordered]
        found.append(Matrix(title, ordered, rows, starts))
    return sorted(found, key=lambda matrix: (not matrix.group_starts, not _shows_trouble(matrix)))


def _shows_trouble(matrix: Matrix) -> bool:
    return any(square.state in ("slow", "failed") for row in matrix.rows for square in row)
