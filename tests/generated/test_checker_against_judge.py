"""The checker against a judge that tries every order, on plans that are written at random."""

from itertools import groupby

import pytest
from msgspec.structs import replace

from orch.plans.checker.ordering import Ordering, are_threads_own
from orch.plans.checker.pipelines import groups_of
from orch.plans.checker.shapes import Shapes
from orch.plans.checker.spares import find_spares
from orch.plans.checker.verdict import examine
from orch.plans.collectives import Collective
from tests.support.judge import fault_of
from tests.support.samples import LARGE
from tests.support.trial_by_judge import Disagreement, plan_of_seed, try_seeds

SEEDS = range(20_000 if LARGE else 400)


def test_the_checker_and_the_judge_agree():
    tally = try_seeds(SEEDS)
    print(dict(tally))
    assert tally["unknown"] < 0.02 * len(SEEDS)
    assert tally["ok"] == tally["right on two islands"] + tally["refused on two islands"]
    assert tally["refused on two islands"] < 0.1 * tally["ok"]
    assert all(tally[outcome] > 0.02 * len(SEEDS) for outcome in ("ok", "race", "deadlock", "wrong-result"))


def ports_follow_the_walk(monkeypatch):
    def after_all_requests(self, port, step, issuer):
        return self._clocks.join(issuer, *(queue.done[-1] for queue in self._queues[port].values()))

    monkeypatch.setattr(Ordering, "_after_queue", after_all_requests)


def rounds_are_whole(monkeypatch):
    def whole_only(self, least, most, ascending=Shapes.ascending):
        sizes = list(ascending(self, least, most))
        return iter([each for each in sizes if all(each[0] % unit == 0 for unit, _ in self._paces)] or sizes)

    monkeypatch.setattr(Shapes, "ascending", whole_only)


def three_rounds_stand_for_all(monkeypatch):
    def without_slack(plan):
        return [group._replace(slack=0, credit=0, credited={}) for group in groups_of(plan)]

    monkeypatch.setattr("orch.plans.checker.all_sizes.groups_of", without_slack)


def a_rank_may_send_to_itself(monkeypatch):
    monkeypatch.setattr(Collective, "shifts", lambda self, ranks: range(ranks if self.name == "sendrecv" else 1))


@pytest.mark.parametrize(
    "weaken", [ports_follow_the_walk, rounds_are_whole, three_rounds_stand_for_all, a_rank_may_send_to_itself]
)
def test_the_judge_catches_a_weaker_checker(weaken, monkeypatch):
    weaken(monkeypatch)
    with pytest.raises(Disagreement, match="ok, but the judge finds a fault"):
        try_seeds(SEEDS)


def test_data_ops_whose_barrier_is_dropped_may_run_in_either_order():
    swapped = 0
    for plan in map(plan_of_seed, SEEDS):
        safeguards = examine(plan).safeguards
        if plan.packet_shares or not find_spares(plan, safeguards).transfer_barriers:
            continue
        runs = (groupby((op for op in block.ops if op.name != "nop"), are_threads_own) for block in plan.blocks)
        blocks = (
            replace(block, ops=tuple(op for own, run in of_block for op in list(run)[:: -1 if own else 1]))
            for block, of_block in zip(plan.blocks, runs, strict=True)
        )
        assert (
            fault_of(replace(plan, blocks=tuple(blocks)), 3, safeguards.entry_barrier, safeguards.exit_barrier) is None
        )
        swapped += 1
    assert swapped
