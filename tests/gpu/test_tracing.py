import shutil

import pytest

import orch
from orch.analysis.explanation import explain
from orch.plans.lowering.program import Topology
from tests.support.commands import cli, cli_json
from tests.support.samples import FAMILIES
from tests.support.tracing import assert_causal, assert_one_span_for_each_op, delayed, trace_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", FAMILIES)
def test_one_span_for_each_op_and_no_wait_ends_before_its_signal_starts(family):
    plan = FAMILIES[family]
    for size, topology, split in ((4096, None, 1), (10_008, Topology((0, 1), (0, 0)), 2)):
        trace = trace_of(plan, size, "cuda", topology, split=split, threads=256)
        assert_one_span_for_each_op(plan, trace, split)
        assert_causal(trace)


@pytest.mark.parametrize("algo", ["direct", "twoshot", "ring"])
def test_explain_names_a_delayed_rank_and_otherwise_none(algo):
    for size in (4096, 1 << 20, 64 << 20):
        assert explain(trace_of(orch.new_plan("allreduce", 4, algo), size, "cuda")).slow_rank is None
    explained = explain(trace_of(delayed(algo, 4, 2, 30), 1 << 20, "cuda"))
    assert explained.slow_rank == 2
    assert max(explained.critical_path, key=lambda leg: leg.time_us).rank == 2


def test_a_run_has_compile_events_and_telemetry_that_sees_another_process(tmp_path, monkeypatch):
    import cupy

    held = cupy.zeros(1)  # this process is now the other one
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("ORCH_HOME", str(tmp_path))
    seen = []
    with orch.subscribe(seen.append, "compile"):
        runs = [orch.submit(FAMILIES["put"], sizes="1M") for _ in range(2)]
    assert [{event.cache_hit for event in seen if event.run_id == run.id} for run in runs] == [{False}, {True}]
    (gpu,) = runs[0].telemetry
    assert gpu.samples >= 2 and gpu.peak_watts > 0 and gpu.peak_celsius > 0 and gpu.lowest_sm_mhz > 0
    assert "also in use by another process" in cli("show", 1).stdout and held.sum() == 0


@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems on the PATH")
def test_agents_run_under_nsight_systems(saved, tmp_path):
    folder = tmp_path / "my profiles; $(true)"
    (run,) = cli_json("submit", saved(FAMILIES["put"]), "--size", "4K", "--nsys", folder, CUDA_VISIBLE_DEVICES="0")
    captures = [path for path in folder.iterdir() if path.suffix in (".nsys-rep", ".qdstrm")]
    assert run["state"] == "succeeded" and max(path.stat().st_size for path in captures) > 10_000
