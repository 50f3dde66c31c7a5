import codecs

import pytest

import orch
from orch.library.dispatching import current
from orch.settings import Geometry
from orch.tuning.candidates import Space, candidates

PLANS = {algo: orch.new_plan("allreduce", 4, algo) for algo in ("ring", "direct", "twoshot")}


def trial(algo, split, size, time_us, **fields):
    fixed = {"dtype": "float16", "threads": 256, "packet": "ll16", "status": "ok", "plan_digest": PLANS[algo].digest}
    return orch.Trial(
        candidate=f"{algo}/t256/s{split}/ll16", split=split, size_bytes=size, time_us=time_us, **fixed | fields
    )


@pytest.fixture
def tuning_file(tmp_path):
    trials = [
        trial("twoshot", 1, 4096, 2.0, chosen=True),
        trial("twoshot", 2, 4096, 1.9),  # a lucky first timing
        trial("ring", 2, 4096, 9.0, chosen=True),
        trial("direct", 4, 1 << 20, 5.0, chosen=True),
        trial("ring", 8, 1 << 20, 1.0, chosen=True),
        trial("ring", 8, 1 << 22, None, status="wrong"),
    ]
    sources = {plan.digest: plan.source for plan in PLANS.values()}
    orch.Tuning("allreduce", 4, "4 x GPU", trials, sources.get).save(tmp_path / "tuning.json")
    return tmp_path / "tuning.json"


def choice(size, islands=(0,) * 4, collective="allreduce"):
    plan, geometry = current().choose(collective, islands, size, "bfloat16")
    return plan.name.split("_")[1], geometry.threads, geometry.split


def test_the_tuned_winner_of_the_nearest_size_is_chosen(tuning_file):
    tuning_file.write_bytes(codecs.BOM_UTF8 + tuning_file.read_bytes())
    with orch.dispatch(tuning=tuning_file):
        assert [choice(size) for size in (2, 65536, 65538)] == [("twoshot", 256, 1)] * 2 + [("direct", 256, 4)]
        assert choice(1 << 30) == ("direct", 1024, 4)
        assert choice(4096, collective="allgather") == ("packet", 1024, 1)
        with orch.dispatch(pattern="ring*"):
            assert choice(4096) == ("ring", 256, 2)
        assert choice(4096) == ("twoshot", 256, 1)
    assert choice(4096) == ("twoshot", 1024, 1)


def test_without_tuning_a_built_in_suits_the_size_and_the_islands():
    assert [choice(1 << 24, islands)[0] for islands in ((0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 0, 1), (0,))] == [
        *("direct", "hierarchical"),
        *("direct", "copy"),
    ]
    with orch.dispatch(pattern="ring/t256/s2*"):
        assert choice(4096) == ("ring", 256, 2)
    with orch.dispatch(pattern="tree*"), pytest.raises(orch.OrchError, match="matches no candidate"):
        choice(4096)


def test_a_file_that_is_no_tuning_is_refused(saved):
    with pytest.raises(orch.OrchError, match="not a tuning file"), orch.dispatch(tuning=saved(PLANS["ring"])):
        pass


def test_candidates_have_stable_names_and_start_with_each_plans_own_geometry():
    found = candidates(PLANS, Space([256, 1024], [1, 4]), 4)
    assert [each.name for each in found[:3]] == [f"{algo}/t1024/s1/ll16" for algo in PLANS]
    assert len(found) == 4 + 4 + 8
    assert [each.geometry for each in found if each.name == "twoshot/t256/s4/ll8"] == [Geometry(256, 4, "ll8")]
