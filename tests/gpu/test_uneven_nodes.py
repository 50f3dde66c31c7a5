"""Islands of several agents: IPC within each node and NCCL between them, all on one GPU."""

import pytest

from tests.support.commands import cli, cli_json
from tests.support.samples import CORPUS, needs_corpus
from tests.support.servers import gpu_node, ray_cluster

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
