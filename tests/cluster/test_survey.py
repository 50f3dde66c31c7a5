"""Surveys of real Ray nodes, on the CPU back end, with one node really slowed or killed."""

import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import combinations

import psutil
import pytest

import orch
from tests.support.commands import cli, cli_json, cli_process
from tests.support.samples import LARGE
from tests.support.servers import eventually, ray_nodes, service

QUICK = ("--size", "1M", "--iters", 5, "--warmup", 1)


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
    assert survey.state == "succeeded" and "failing node node3" in survey.notes[1]
    assert Counter(tuple(run.hosts) for run in pairs()) == Counter(combinations([f"node{n}" for n in range(5)], 2))
    (diagnosis,) = cli_json("diagnose", "--tag", "night", "--tolerance", "90%", status=1)
    assert [(each["kind"], each["hosts"]) for each in diagnosis["suspects"]] == [("node", ["node3"])]


@pytest.mark.skipif(not LARGE, reason="needs two idle cores: set ORCH_TEST_LARGE=1")
def test_a_slowed_node_is_named():
    with ray_nodes() as nodes:
        added = [nodes.add({}) for _ in range(5)]
        with slowed(added[2]):
            shown = cli_process("survey", "--address", nodes.address, *QUICK, status=1).stdout
    assert shown.partition("faulty: ")[2].split("\n")[2] == "slow node node2", shown
