"""Surveys of real Ray nodes, on the CPU back end, with one node really slowed or killed."""

import shlex
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import combinations

import psutil
import pytest

import orch
from tests.support.commands import cli, cli_json, cli_process, command
from tests.support.samples import LARGE
from tests.support.servers import eventually, gpu_node, ray_nodes, service

QUICK = ("--backend", "cpu", "--size", "1M", "--iters", 5, "--warmup", 1)


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_HOME", str(tmp_path))


def pairs():
    return [run for run in orch.runs(tag="survey-1") if len(run.hosts) == 2 and "retest" not in run.tags]


@contextmanager
def slowed(node):
    """Its agents are stopped for most of the time."""
    raylet, is_over = psutil.Process(node.all_processes["raylet"][0].process.pid), threading.Event()

    def signal_all(agents, name):
        for agent in agents:
            with suppress(psutil.Error):
                getattr(agent, name)()

    def throttle():
        agents, found_at = [], 0
        while not is_over.is_set():
            if time.monotonic() > found_at + 0.2:
                with suppress(psutil.Error):
                    agents = [each for each in raylet.children() if "AgentActor" in " ".join(each.cmdline())]
                found_at = time.monotonic()
            signal_all(agents, "suspend")
            time.sleep(0.02)
            signal_all(agents, "resume")
            time.sleep(0.002)

    (thread := threading.Thread(target=throttle)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@pytest.mark.skipif(not LARGE, reason="takes a minute: set ORCH_TEST_LARGE=1")
def test_a_node_that_dies_is_named_and_each_pair_runs_once_across_a_restart():
    with ray_nodes() as nodes:
        added = [nodes.add({"include_dashboard": True, "dashboard_port": 0} if not n else {}) for n in range(5)]
        with service("--address", nodes.address):
            cli("survey", "--detach", "--tag", "night", "--tolerance", "90%", *QUICK)
            eventually(lambda: len(pairs()) >= 2)
            nodes.kill(added[3])
        assert orch.runs(id=1)[0].state == "queued" and len(pairs()) < 10
        with service("--address", nodes.address):
            survey = orch.wait(1, timeout=300)
    assert survey.state == "succeeded" and "missing node node3" in survey.notes[1]
    assert Counter(tuple(run.hosts) for run in pairs()) == Counter(combinations([f"node{n}" for n in range(5)], 2))
    (diagnosis,) = cli_json("diagnose", "--tag", "night", status=1)
    assert [(each["kind"], each["hosts"]) for each in diagnosis["suspects"]] == [("node", ["node3"])]


@pytest.mark.skipif(not LARGE, reason="needs two idle cores: set ORCH_TEST_LARGE=1")
def test_a_slowed_node_is_named():
    with ray_nodes() as nodes:
        added = [nodes.add({}) for _ in range(5)]
        with slowed(added[2]):
            shown = cli_process("survey", "--address", nodes.address, *QUICK, status=1).stdout
    assert shown.partition("faulty: ")[2].split("\n")[3].startswith("slow node node2, since"), shown


@pytest.mark.skipif(not LARGE, reason="takes two minutes: set ORCH_TEST_LARGE=1")
def test_a_dead_node_and_a_lost_gpu_are_named_and_the_pasted_command_clears_a_node_that_is_back():
    with ray_nodes() as nodes:
        added = [nodes.add(gpu_node(claims)) for claims in (4, 4, 4, 3)]
        nodes.kill(added[1])
        asked = ("survey", "--address", nodes.address, "--quick", "--tolerance", "95%", "--tag", "night", *QUICK)
        assert cli_process(*asked, "--hosts", status=1).stdout == "node1\nnode3\n"
        dead, short = cli_json("diagnose", "--tag", "night", status=1)[0]["suspects"]
        assert "is dead" in dead["reason"] and "3 GPUs, where 4" in short["reason"] and nodes.address in dead["retest"]
        # The survey starts first, and waits for the node.
        with subprocess.Popen(command(*shlex.split(dead["retest"])[1:]), stderr=subprocess.PIPE, text=True) as again:
            assert any("Waiting up to" in line for line in again.stderr)
            nodes.add(gpu_node(4) | {"node_name": "node1"})
            assert (again.communicate(), again.returncode)[1] == 0
    assert cli("diagnose", "--tag", "night", "--hosts", status=1).stdout == "node3\n"
