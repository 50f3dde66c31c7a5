import pytest

import orch
from tests.support.commands import cli, cli_json
from tests.support.samples import DEADLOCK, LARGE

SIZE = 1 << 30
SHAPES = [(2, 4), (2, 8), (4, 8), (8, 1), *[(32, 8)] * LARGE]


def cost(plan, *options, size=SIZE):
    (counted,) = cli_json("plan", "cost", plan, "--size", size, *options)
    return counted


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "reducescatter", "alltoall"])
@pytest.mark.parametrize(("nodes", "each"), SHAPES)
def test_large_messages_cross_the_network_no_more_than_they_must(collective, nodes, each):
    share = SIZE * (nodes - 1) // nodes
    least = {"allreduce": 2 * share // each, "alltoall": share}.get(collective, share // each)
    counted = cost(collective, "--gpus", nodes * each, "--nodes", nodes)
    assert counted["network_bytes"] == counted["least_network_bytes"] == least
    assert counted["workspace_bytes"] <= 3 * SIZE and counted["link_bytes"] >= counted["least_link_bytes"]


def test_a_flat_allgather_sends_eight_times_too_much_and_is_bound_by_the_network():
    flat = cost("allgather:direct", "--gpus", 16, "--nodes", 2, "--net-gbps", 25)
    assert (flat["network_bytes"], flat["link_bytes"]) == (8 * flat["least_network_bytes"], SIZE * 7 // 16)
    assert (flat["bottleneck"], flat["least_time_us"]) == ("network", pytest.approx(SIZE / 2 / 25e3))
    shown = cli("plan", "cost", "allgather:direct", "--gpus", 16, "--nodes", 2, "--size", "1G")
    assert "8.00" in shown.stdout and "bounds, not predictions" in shown.stdout and not shown.stderr


@pytest.mark.parametrize(
    ("algo", "times", "rounds"), [("direct", 1.5, 2), ("ring", 1.5, 6), ("twoshot", 3, 2), ("oneshot", 6, 1)]
)
def test_within_a_node_packets_count_double_and_rounds_follow_the_algorithm(algo, times, rounds):
    counted = cost(f"allreduce:{algo}", "--gpus", 4)
    assert (counted["link_bytes"], counted["least_link_bytes"]) == (times * SIZE, 1.5 * SIZE)
    assert (counted["rounds"], counted["network_bytes"], counted["bottleneck"]) == (rounds, 0, "links")


@pytest.mark.parametrize("collective", ["sendrecv", "broadcast", "reduce", "gather", "scatter"])
def test_no_plan_beats_the_bounds(collective):
    for nodes in (1, 2, 4):
        counted = cost(collective, "--gpus", 6, "--nodes", nodes, size=6 << 20)
        assert counted["network_bytes"] >= counted["least_network_bytes"] >= (nodes > 1)
        assert counted["link_bytes"] >= counted["least_link_bytes"]


def test_a_two_node_allreduce_takes_three_kernels_and_a_short_one_a_single_exchange():
    assert cost("allreduce", "--gpus", 16, "--nodes", 2)["kernels"] == 3
    assert [cost("allreduce", "--gpus", 32, "--nodes", 4, size=size)["exchanges"] for size in (4096, SIZE)] == [1, 2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--nodes", 5), "Give 1 to 4"),
        (("--net-gbps", "nan"), "--net-gbps is nan"),
        (("--size", 3), "a larger one"),
        (("--json", "--csv"), "contradict"),
    ],
)
def test_what_cannot_be_counted_is_refused(options, expected):
    assert expected in cli("plan", "cost", "allgather", "--gpus", 4, "--size", "1M", *options, status=2).stderr


def test_a_faulty_plan_has_no_cost(saved):
    assert "deadlock" in cli("plan", "cost", saved(DEADLOCK), "--size", "1M", status=1).stderr


def test_nodes_choose_two_levels_or_say_that_they_change_nothing(tmp_path, saved):
    def notice(*arguments):
        return "--nodes 2 has no effect" in cli(*arguments, "--gpus", 4, "--nodes", 2).stderr

    path = tmp_path / "plan.json"
    assert not notice("plan", "new", "broadcast", "-o", path) and orch.load(path).name == "broadcast_hierarchical_2x2"
    assert notice("plan", "new", "gather", "-o", path) and notice("check", "allreduce:ring") and notice("check", path)
    assert "With --nodes" in cli("plan", "new", "allgather", "--gpus", 128, "-o", path, status=2).stderr
