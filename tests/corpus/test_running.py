import pytest

from orch.plans.lowering.lower import lower
from orch.settings import Settings
from tests.support.in_process import fault_across, islands_of, measure_in_process
from tests.support.samples import (
    LARGE,
    ODD_SIZE,
    RUNS,
    TWO_NODE,
    checked_sample,
    each,
    needs_corpus,
    sample,
    varied,
    within_bounds,
)

SIZES = [4096, ODD_SIZE // 20 + 2, *([4 << 20] if LARGE else [])]


@each(RUNS)
def test_every_real_plan_is_right(name):
    plan = sample(name)
    sizes = [within_bounds(plan, size) for size in SIZES]
    measurements = measure_in_process(plan, sizes, Settings(iters=1, warmup=0, check=False, **varied(name)), "cpu")
    assert [measurement.fault for measurement in measurements] == [""] * len(sizes)


@each([name for name in RUNS if LARGE or "_n16" not in name])
def test_every_real_plan_is_right_on_two_islands(name):
    plan = sample(name)
    assert fault_across(plan, islands_of(plan.ranks // 2, plan.ranks // 2), checked_sample(name), **varied(name)) == ""


@each(TWO_NODE)
def test_each_two_node_plan_needs_one_exchange(name):
    plan = sample(name)
    assert len(lower(plan, islands_of(plan.ranks // 2, plan.ranks // 2), checked_sample(name)).exchanges) == 1


@needs_corpus
@pytest.mark.parametrize("counts", [(4, 4), (8,), (5, 3), (1,) * 8])
def test_a_two_node_plan_is_right_however_the_nodes_are_filled(counts):
    assert fault_across(sample("v2/default_allreduce_tbg1_2x4.json"), islands_of(*counts)) == ""
