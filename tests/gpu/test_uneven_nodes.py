"""Islands of several agents: IPC within each node and NCCL between them, all on one GPU."""

import pytest

from orch.db.database import Database
from orch.db.traces import load_trace
from tests.support.commands import cli, cli_json
from tests.support.samples import BUILT_INS, CORPUS, LARGE, needs_corpus
from tests.support.servers import gpu_node, ray_cluster
from tests.support.tracing import assert_causal

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def address():
    with ray_cluster(gpu_node(2), gpu_node(1)) as address:
        yield address


@needs_corpus
def test_a_two_node_plan_is_right_on_five_and_three_ranks(address):
    path = CORPUS / "v2/default_allreduce_tbg1_2x4.json"
    (run,) = cli_json("submit", path, "--share", "--size", 10_002, "--iters", 2, "--warmup", 0, "--address", address)
    assert [(agent["island"], len(agent["ranks"])) for agent in run["agents"]] == [(0, 3), (0, 2), (1, 3)]
    nodes = [line.split()[2] for line in cli("show", "last", "--ranks").stdout.splitlines()[-8:]]
    assert nodes == [agent["node"][:8] for agent in run["agents"] for _ in agent["ranks"]]


def test_doctor_tests_peer_access_and_an_nccl_exchange(address):
    details = cli("doctor", "--address", address).stdout
    assert "all GPUs have peer access" in details and "was right through NCCL" in details
    assert [details.count(f", by {means}: ") for means in ("IPC", "NCCL")] == [1, 2]


def test_the_two_level_built_ins_meet_inside_their_phases(address):
    names = [f"{collective}:{algo}" for collective, algo in BUILT_INS if algo == "hierarchical"]
    asked = ("--gpus", 4, "--nodes", 2, "--share", "--size", 100_008, "--iters", 2, "--warmup", 0, "--trace")
    runs = cli_json("submit", *names[:: 1 if LARGE else 4], *asked, "--address", address)
    assert all(any("barrier" in note for note in run["notes"]) for run in runs)
    assert_causal(load_trace(Database(), 1, runs[0]["results"][0]["size_bytes"])[0])
