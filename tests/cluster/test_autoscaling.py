"""A head with no CPUs, whose autoscaler starts workers on this machine."""

import pytest

from tests.support import servers
from tests.support.commands import cli, cli_json, cli_process
from tests.support.queueing import PLAN, QUICK
from tests.support.samples import LARGE
from tests.support.servers import autoscaling_cluster, descendants, eventually, named


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_HOME", str(tmp_path))


def workers():
    return len(named(descendants(), "raylet/raylet")) - 1


@pytest.mark.parametrize("version", [2, *[1] * LARGE])
def test_a_cluster_with_no_workers_grows_for_a_run_and_shrinks_after_it(version):
    with autoscaling_cluster(version, with_dashboard=False) as address:
        assert workers() == 0
        done = cli_process("submit", PLAN, "--nodes", 2, "--address", address, *QUICK)
        assert "Asking the cluster's autoscaler for 2 CPUs on 2 nodes" in done.stderr
        assert cli_json("show", "last")[0]["nodes"] == 2
        eventually(lambda: workers() == 0)
        lacking = cli_process("submit", PLAN, "--address", address, "--timeout", 1, status=1)
        assert "waited 1 s for 2 GPUs" in lacking.stderr


@pytest.mark.skipif(not LARGE, reason="a slow variant of the test above: set ORCH_TEST_LARGE")
def test_a_service_asks_for_the_nodes_that_its_queue_needs():
    with autoscaling_cluster(2, with_dashboard=True) as address, servers.service("--address", address):
        assert "waits for the cluster's autoscaler" in cli("submit", PLAN, "--nodes", 2, *QUICK).stderr
        eventually(lambda: workers() == 0)
