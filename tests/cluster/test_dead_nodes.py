from tests.support.commands import cli, cli_json
from tests.support.queueing import QUICK
from tests.support.servers import ray_nodes


def test_a_dead_node_can_be_excluded_and_a_run_names_machines():
    with ray_nodes() as nodes:
        nodes.add({})
        nodes.kill(nodes.add({}))
        asked = ("submit", "allreduce", "--gpus", 2, "--address", nodes.address, *QUICK)
        assert cli_json(*asked, "--exclude", "node1")[0]["hosts"] == ["node0"]
        assert "names no node" in cli(*asked, "--exclude", "node2", status=2).stderr
