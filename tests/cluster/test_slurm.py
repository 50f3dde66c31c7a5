"""The nightly job of `examples/cluster`, under a real Slurm."""

import os
import sys
from pathlib import Path

import psutil
import pytest

import orch
from tests.support.queueing import QUICK
from tests.support.samples import EXAMPLES, LARGE
from tests.support.slurm import can_run_slurm, slurm

BIN = Path(sys.executable).parent
pytestmark = pytest.mark.skipif(not (LARGE and can_run_slurm()), reason="needs Slurm, root and ORCH_TEST_LARGE=1")


def test_the_nightly_job_runs_on_any_allocation_keeps_its_history_and_leaves_nothing(tmp_path):
    before = set(Path("/tmp").glob("orch-nightly.*"))
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "ORCH_RESULTS": str(tmp_path)}

    def night(run, nodes, *options):
        script, log = EXAMPLES / "cluster" / "nightly.sbatch", tmp_path / "log"
        arguments = ("--wait", "--nodelist", nodes, "-o", log, script, "--backend", "cpu", *QUICK, *options)
        return run("sbatch", *arguments, **variables).returncode, log.read_text()

    with slurm(["gpu01", "gpu02", "gpu03"]) as run:
        status, said = night(run, "gpu02")
        assert status == 3 and "The speed of 1 node was not judged" in said, said
        assert (tmp_path / "suspects.txt").read_text() == ""
        # Kept to loopback, Ray refuses to start a worker from its command line. To the job, those nodes are broken.
        status, said = night(run, "gpu[01-03]", "--timeout", 20)
        assert status == 1 and said.count("Multi-node Ray clusters are not supported") >= 2, said
        # A stand-in for a worker that keeps running shows that the job ends its workers, and that they clear up.
        (stand_in := tmp_path / "bin" / "ray").parent.mkdir()
        stand_in.write_text(
            f'#!/bin/sh\ncase "$*" in *--head*) exec {BIN}/ray "$@";; esac\necho idle\nexec sleep 400\n'
        )
        stand_in.chmod(0o755)
        variables["PATH"] = f"{stand_in.parent}:{variables['PATH']}"
        status, said = night(run, "gpu[01-02]", "--timeout", 20)
        assert status == 1 and "idle" in said, said
    assert (tmp_path / "suspects.txt").read_text() == "gpu02\ngpu03\n"
    assert 'ray_orch_suspect{fault="missing",host="gpu03"' in (tmp_path / "orch.prom").read_text()
    assert "gpu02" in (tmp_path / "diagnosis.html").read_text()
    steps = orch.runs(db=tmp_path / "history.db", tag="nightly", kind="collective")
    assert [(step.hosts, step.state) for step in steps] == [
        ([host], "succeeded") for host in ("gpu01", "gpu01", "gpu02")
    ]
    assert set(Path("/tmp").glob("orch-nightly.*")) <= before
    commands = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if "/tmp/orch-nightly." in command]
