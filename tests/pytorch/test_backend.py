from importlib.util import find_spec

import pytest

import orch
from tests.support.samples import EXAMPLES
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch: run make test-torch")
ALWAYS = {"ORCH_TORCH_ALWAYS": "1"}


def finished(ranks, program, **environment):
    return torchrun(ranks, "-m", "tests.pytorch.programs", program, **environment).count("done")


@pytest.fixture
def tuning(tmp_path):
    plan = orch.new_plan("allgather", 2, "ring")
    settings = {"dtype": "float32", "threads": 256, "split": 2, "packet": "ll16", "plan_digest": plan.digest}
    trial = orch.Trial(candidate="ring/t256/s2/ll16", size_bytes=8 << 20, time_us=1.0, status="ok", **settings)
    orch.Tuning("allgather", 2, "2 x GPU", [trial], lambda _: plan.source, "cuda").save(tmp_path / "tuning.json")
    return str(tmp_path / "tuning.json")


@pytest.mark.parametrize("program", ["every_collective", "training"])
def test_cpu_tensors_get_gloos_results(program):
    assert finished(2, program, CUDA_VISIBLE_DEVICES="") == 2


def test_a_tuning_that_differs_between_ranks_is_an_error_at_the_start(tuning):
    assert finished(2, "different_tunings", CUDA_VISIBLE_DEVICES="", ORCH_TUNING=tuning) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("program", ["every_collective", "training"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_gpu_tensors_get_nccls_results(ranks, program):
    assert finished(ranks, program, **ALWAYS) == ranks


@pytest.mark.gpu
def test_only_what_was_tuned_or_needs_no_copy_runs_on_orch_in_graphs_too(tuning):
    assert finished(2, "choices", ORCH_TUNING=tuning) == 2


@pytest.mark.gpu
def test_another_call_or_a_lost_rank_raises():
    assert finished(2, "faults") == 1


@pytest.mark.gpu
def test_the_decoding_example_agrees_with_nccl_in_a_graph_and_compiled():
    assert torchrun(2, EXAMPLES / "torch_decoding.py").count("match NCCL") == 2
