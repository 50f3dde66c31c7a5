import codecs
import json
from itertools import product

import pytest

import orch
from orch.library.dispatching import current
from orch.plans.checker.coverage import Coverage, serving_aliased_calls
from orch.plans.checker.verdict import examine
from orch.plans.collectives import COLLECTIVES
from orch.plans.ir import USER_BUFFERS
from orch.plans.lowering.lower import lower
from orch.plans.lowering.program import Topology
from orch.settings import Geometry
from orch.tuning.candidates import Space, candidates
from orch.tuning.results import load_tuning, winners_by_margin
from orch.tuning.untuned import Situation
from tests.support.samples import FAMILIES, FIXTURES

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
    _, plan, geometry = current().choose(Situation(collective, islands, size), "bfloat16")
    return plan.name.split("_")[1], geometry.threads, geometry.split


def test_the_tuned_winner_of_the_nearest_size_is_chosen(tuning_file):
    tuning_file.write_bytes(codecs.BOM_UTF8 + tuning_file.read_bytes())
    with orch.dispatch(tuning=tuning_file):
        assert [choice(size) for size in (2, 65536, 65538)] == [("twoshot", 256, 1)] * 2 + [("direct", 256, 4)]
        assert choice(1 << 30) == ("direct", 1024, 4)
        assert choice(4096, collective="allgather") == ("packet", 256, 1)
        with orch.dispatch(pattern="ring*"):
            assert choice(4096) == ("ring", 256, 2)
        assert choice(4096) == ("twoshot", 256, 1)
    assert choice(4096) == ("oneshot", 256, 1)


def test_a_winner_is_built_once_to_see_whether_it_is_outdated(monkeypatch):
    earlier = orch.load(json.loads(PLANS["ring"].source) | {"buffer_alignment": 64})
    trials = [trial("ring", 1, 1 << power, 2.0, plan_digest=earlier.digest) for power in range(10, 20)]
    built, build = [], orch.Builder.plan
    monkeypatch.setattr(orch.Builder, "plan", lambda builder: built.append(builder.name) or build(builder))
    for setting in ("4 x A100", "4 x H100"):
        (notice,) = orch.Tuning("allreduce", 4, setting, trials, lambda _: earlier.source).outdated
        assert notice.startswith("allreduce_ring_n4 has changed")
    assert built == ["allreduce_ring_n4"]


def test_without_tuning_a_built_in_suits_the_size_and_the_islands():
    assert [choice(1 << 24, islands)[0] for islands in ((0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 0, 1), (0,))] == [
        *("direct", "hierarchical"),
        *("direct", "copy"),
    ]
    with orch.dispatch(pattern="ring/t256/s2*"):
        assert choice(4096) == ("ring", 256, 2)
    with orch.dispatch(pattern="tree*"), pytest.raises(orch.OrchError, match="matches no candidate"):
        choice(4096)


BOTH = frozenset(USER_BUFFERS)


def test_an_untuned_allreduce_follows_size_ranks_and_what_peers_can_reach():
    def names(ranks, reachable, inplace, sizes=(8 << 10, 64 << 10, 256 << 10, 4 << 20)):
        calls = (Situation("allreduce", (0,) * ranks, size, 0, reachable, inplace) for size in sizes)
        return [current().choose(call, "float16").label for call in calls]

    assert names(2, BOTH, False) == ["oneshot/out", "oneshot/out", "pull", "pull"]
    assert names(8, BOTH, False) == ["oneshot/out", "pull", "pull", "direct/out"]
    assert names(8, BOTH, True) == ["oneshot", "twoshot", "direct", "direct"]
    assert names(8, frozenset(), None) == ["oneshot/out", "twoshot/out", "twoshot/out", "direct"]


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_no_untuned_choice_needs_a_copy_of_reachable_memory(collective):
    sides = COLLECTIVES[collective].sides_of_every_rank
    for size, inplace in product((3000, 3 << 20), (False, True) if sides == BOTH else [None]):
        plan = current().choose(Situation(collective, (0,) * 3, size, 0, sides, inplace), "float16").plan
        coverage = Coverage(plan, examine(plan))
        assert lower(plan, Topology.together(3), coverage.checked).reached_by_peers <= sides
        assert plan.inplace == inplace or (not plan.inplace and serving_aliased_calls(coverage))


def test_a_tuned_built_in_takes_the_form_of_the_call(tuning_file):
    with orch.dispatch(tuning=tuning_file):
        calls = (Situation("allreduce", (0,) * 4, 1 << 20, 0, BOTH, inplace) for inplace in (True, False))
        chosen = [current().choose(call, "float16") for call in calls]
    assert [(each.plan.inplace, each.geometry.threads) for each in chosen] == [(True, 256), (False, 256)]


def test_a_file_that_is_no_tuning_is_refused(saved):
    with pytest.raises(orch.OrchError, match="not a tuning file"), orch.dispatch(tuning=saved(PLANS["ring"])):
        pass


def test_candidates_have_stable_names_and_start_with_each_plans_own_geometry():
    found = candidates(PLANS, Space([256, 1024], [1, 4]), 4)
    assert [each.name for each in found[:3]] == [f"{algo}/t1024/s1/ll16" for algo in PLANS]
    assert len(found) == 4 + 4 + 8
    assert [each.geometry for each in found if each.name == "twoshot/t256/s4/ll8"] == [Geometry(256, 4, "ll8")]


@pytest.mark.parametrize("time", ["NaN", "Infinity", "-1.0", "0"])
def test_a_tuning_with_an_impossible_time_is_refused(tuning_file, time):
    tuning_file.write_text(tuning_file.read_text().replace('"time_us": 9.0', f'"time_us": {time}'))
    with pytest.raises(orch.OrchError, match=r"damaged.*trials\[2\].time_us"), orch.dispatch(tuning=tuning_file):
        pass


@pytest.mark.parametrize(("time_us", "split"), [(9.81, 1), (9.79, 2)])
def test_a_finalist_must_beat_the_default_by_two_percent(time_us, split):
    default, finalist = trial("ring", 1, 4096, 10.0), trial("ring", 2, 4096, time_us)
    assert winners_by_margin([finalist, default], default.geometry) == [default if split == 1 else finalist]


def test_released_tuning_files_open_whole_and_keep_their_plans(caplog, tmp_path):
    for backend, name in (("cuda", "gpu"), ("cpu", "cpu")):
        path = FIXTURES / f"release_acae238_{name}_tuning.json"
        tuning = load_tuning(path)
        assert all(tuning.plan(trial.plan_digest).digest == trial.plan_digest for trial in tuning.trials)
        tuning.save(tmp_path / "again.json")
        assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text()) | {"backend": backend}
    with orch.dispatch(tuning=FIXTURES.glob("release_*_tuning.json")):
        assert choice(4096, (0, 0)) == ("direct", 256, 1)
    assert "from the CPU back end" in caplog.text


def test_a_tuning_serves_only_its_own_root_and_only_plans_that_sum():
    def tuned(plan):
        timed = [trial("ring", 8, 4096, 1.0, plan_digest=plan.digest)]
        return orch.Tuning(plan.collective, plan.ranks, "GPUs", timed, lambda _: plan.source)

    with orch.dispatch(tuning=[tuned(orch.new_plan("reduce", 4, root=2)), tuned(FAMILIES["min"])]):
        chosen = [current().choose(Situation("reduce", (0,) * 4, 4096, root), "float16") for root in (2, 3)]
        assert [(plan.root, geometry.split) for _, plan, geometry in chosen] == [(2, 8), (3, 1)]
        assert current().choose(Situation("allreduce", (0, 0), 4096), "float16").plan.reduction == "sum"
