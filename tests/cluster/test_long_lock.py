"""Real runs under a lock that lasts longer than their lease."""

import time
from contextlib import ExitStack, nullcontext

import pytest

import orch
from orch.db.database import LEASE_SECONDS, Database
from tests.support import servers
from tests.support.commands import cli, command, in_foreground
from tests.support.queueing import PLAN, QUICK, gate
from tests.support.samples import LARGE
from tests.support.servers import eventually


@pytest.mark.skipif(not LARGE, reason="takes minutes: set ORCH_TEST_LARGE=1")
@pytest.mark.usefixtures("either_database")
@pytest.mark.parametrize("served", [False, True], ids=["plain", "served"])
def test_a_run_outlasts_a_long_lock(served, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    database = Database()
    with servers.service() if served else nullcontext(), ExitStack() as running, ExitStack() as closed_gate:
        hanging = closed_gate.enter_context(gate(4096))
        submitting = running.enter_context(in_foreground(command("submit", PLAN, *QUICK, "--size", "4K", *hanging)))
        eventually(lambda: [run for run in orch.runs() if run.results])
        with database.transaction() as holder:
            holder.exec_driver_sql("BEGIN EXCLUSIVE" if database.is_sqlite else "LOCK TABLE attempts")
            closed_gate.close()  # the run goes on, and wants to store its last size
            time.sleep(LEASE_SECONDS + 15)
        cli("runs")
        assert submitting.wait() == 0
    assert [(run.state, len(run.results), len(run.attempts)) for run in orch.runs()] == [("succeeded", 2, 1)]
