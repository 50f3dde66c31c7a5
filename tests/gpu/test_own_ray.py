import re

import pytest

import orch
from tests.support.commands import cli, cli_json, cli_process
from tests.support.samples import CORPUS, DEADLOCK, EXAMPLES, FAMILIES, needs_corpus

pytestmark = pytest.mark.gpu
ONE_GPU, SAME_GPU_TWICE = {"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "0,0"}
QUICK = ("--iters", 2, "--warmup", 0)


@needs_corpus
def test_the_main_job_and_whole_sweeps():
    plans = CORPUS / "v2/allreduce_n16.json", CORPUS / "v2/default_allreduce_2nodes_1K_64K_2x8.json"
    done = cli_process("submit", plans[0], "--gpus", 16, **ONE_GPU)
    assert "16 ranks sharing 1 GPU" in done.stderr.splitlines()[0]
    assert re.search(r"Run 1 succeeded.*NVIDIA.*time \(us\).*CUDA events", cli("show", "last").stdout, re.S)
    free, bounded = cli_json("submit", *plans, "-b", "1K", "-e", "1G", "--baseline", "nccl", *QUICK, **ONE_GPU)
    assert [(len(run["results"]), len(run["skipped"])) for run in (free, bounded)] == [(21, 0), (7, 14)]
    assert free["agents"][0]["gpu"]["uuid"].startswith("GPU-") and free["gpus_used"] == 1
    assert {result["speedup"] for result in free["results"]} == {None} and "ranks share a GPU" in free["notes"][-1]


def test_a_deadlock_and_a_lack_of_memory_leave_the_gpu_usable(saved):
    plans = saved(DEADLOCK), saved(FAMILIES["put"])
    done = cli(
        "submit", *plans, "--no-check", "--timeout", 5, "--size", "1M", "--size", "1T", "-v", status=1, **ONE_GPU
    )
    large, stuck = orch.runs()
    assert re.search(r"rank \d, thread block 0, op 0 \(wait\) waits for a signal from rank \d", stuck.error)
    assert [result.wrong for result in large.results] == [0]
    assert re.search(r"At size 1T: it needs [\d,]+ bytes .* of GPU memory, and [\d,]+ bytes .* are free", large.error)
    assert "measuring 1M" in done.stderr


def test_two_agents_on_one_gpu_reach_each_other_through_ipc(saved):
    plans = [saved(FAMILIES[family]) for family in ("reduce", "packets")]
    plans += [saved(orch.new_plan("alltoall", 6)), EXAMPLES / "findings" / "early-exit.json"]
    runs = cli_json("submit", *plans, "--size", 100_008, "--size", "1M", *QUICK, **SAME_GPU_TWICE)
    assert [[agent["island"] for agent in run["agents"]] for run in runs] == [[0, 0]] * 4
    assert [any("barrier" in note for note in run["notes"]) for run in runs] == [False, False, False, True]


def test_tuning_keeps_unsupported_candidates_and_its_winner_is_used(saved):
    path = saved(orch.new_plan("allreduce", 2))
    space = ("--threads", "256,1024", "--split", "1,8,128")
    trials = {trial["candidate"]: trial for trial in cli_json("tune", path, "--size", "16M", *space, **ONE_GPU)}
    assert len(trials) == 6 and trials["allreduce_direct_n2/t1024/s128/ll16"]["status"] == "unsupported"
    (winner,) = cli_json("best", "allreduce")
    (run,) = cli_json("submit", path, "--tuned", "--size", "8M", **ONE_GPU)
    assert (run["results"][0]["candidate"], run["results"][0]["threads"]) == (winner["candidate"], winner["threads"])


def test_without_peer_access_two_agents_of_a_node_use_nccl_and_say_so(saved):
    arguments = ("submit", saved(FAMILIES["reduce"]), "--size", 100_008, *QUICK)
    (run,) = cli_json(*arguments, NCCL_P2P_DISABLE="1", **SAME_GPU_TWICE)
    assert [agent["island"] for agent in run["agents"]] == [0, 1] and run["results"][0]["exchanges"]
    assert any("through NCCL, because NCCL_P2P_DISABLE" in note for note in run["notes"])
    (run,) = cli_json(*arguments, status=1, NCCL_P2P_DISABLE="1", NCCL_SOCKET_IFNAME="nothing0", **SAME_GPU_TWICE)
    assert "no socket interface found" in run["error"] and "NCCL WARN" in cli("logs", "last").stdout
