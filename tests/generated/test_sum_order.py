"""The checker's `sum_order` against the bits that the CPU executor gives."""

from collections import Counter

import pytest

import orch
from orch.plans.add_order import AddOrder
from orch.plans.checker.sum_trees import SumTrees
from tests.support.in_process import islands_of
from tests.support.random_sums import RandomSums, order_in_the_bits
from tests.support.samples import LARGE

SEEDS = range(1000 if LARGE else 80)


def agreed_order(seed):
    plan = RandomSums(seed).plan()
    report = orch.check(plan)
    assert report.verdict == "ok", seed
    assert any(finding.kind == "ranks-differ" for finding in report.findings) == (report.sum_order == "differs"), seed
    assert report.sum_order == order_in_the_bits(plan, seed=seed), f"seed {seed}: the bits disagree"
    if LARGE or seed % 4 == 0:
        assert report.sum_order == order_in_the_bits(plan, islands_of(2, plan.ranks - 2), seed), f"seed {seed}"
    return report.sum_order


def test_sum_order_agrees_with_the_bits_on_one_island_and_on_two():
    tally = Counter(map(agreed_order, SEEDS))
    print(dict(tally))
    assert all(tally[order] > 0.1 * len(SEEDS) for order in ("rank-order", "same-on-all-ranks", "differs"))


def lowering_keeps_the_listed_order(monkeypatch):
    class AsListed(AddOrder):
        def positions(self, op):
            return op.add_order or range(len(op.moves[0].sources))

    monkeypatch.setattr("orch.plans.checker.memory.AddOrder", AsListed)


def any_two_terms_can_change_places(monkeypatch):
    monkeypatch.setattr(SumTrees, "sum_of", lambda self, addends, sum_of=SumTrees.sum_of: sum_of(self, sorted(addends)))


def an_op_does_not_round(monkeypatch):
    def flattened(self, addends, sum_of=SumTrees.sum_of):
        (lowest, first), *others = *sorted(addends[:2]), *addends[2:]
        opened = [(lowest + rank, tree) for rank, tree in self._addends[first]] or [(lowest, first)]
        return sum_of(self, [*opened, *others])

    monkeypatch.setattr(SumTrees, "sum_of", flattened)


@pytest.mark.parametrize(
    "weaken", [lowering_keeps_the_listed_order, any_two_terms_can_change_places, an_op_does_not_round]
)
def test_the_bits_catch_a_weaker_checker(weaken, monkeypatch):
    weaken(monkeypatch)
    with pytest.raises(AssertionError, match=r"seed \d+: the bits disagree"):
        for seed in range(1000):
            agreed_order(seed)
