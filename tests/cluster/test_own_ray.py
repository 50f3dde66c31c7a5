"""Commands that start and stop a Ray of their own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import orch
from tests.support.commands import cli, cli_json, cli_process, command
from tests.support.samples import DEADLOCK, EXAMPLES, FAMILIES

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_main_job_runs_and_is_shown_and_rerun(tmp_path):
    (user_home := tmp_path / "home").mkdir()
    done = cli_process("submit", EXAMPLES / "allreduce_direct_n16.json", "--gpus", 16, HOME=str(user_home), **NO_GPU)
    assert "16 ranks on the CPU back end" in done.stderr.splitlines()[0]
    assert list(user_home.iterdir()) == []
    shown = cli("show", "last").stdout
    assert shown.split("\n\n")[:2] == done.stdout.split("\n\n")[:2] and "CPU time (us)" in shown
    (first,), (again,) = cli_json("show", 1), cli_json("rerun", 1, "--tag", "again", **NO_GPU)
    assert (again["id"], again["state"], again["tags"], again["gpus_used"]) == (2, "succeeded", ["again"], 0)
    assert [result["size_bytes"] for result in again["results"]] == [
        result["size_bytes"] for result in first["results"]
    ]


def test_python_can_submit_twice_and_keeps_its_environment(saved):
    script = (
        "import os, sys, orch; path, home = sys.argv[1], os.environ['HOME'];"
        "print([orch.submit(path, sizes='1K', iters=1).state for _ in range(2)], os.environ['HOME'] == home)"
    )
    arguments = [sys.executable, "-c", script, saved(FAMILIES["put"])]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | NO_GPU)
    assert done.stdout == "['succeeded', 'succeeded'] True\n", done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_is_cancelled_with_its_finished_sizes_and_leaves_no_process(saved, stop):
    sizes = ["--size", "1K", "--size", "64M", "--iters", "500"]
    arguments = command("submit", saved(FAMILIES["reduce"]), *sizes)
    # A shell's background jobs ignore Ctrl-C, and pass that on to their children.
    in_foreground = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, env=os.environ | NO_GPU, **in_foreground) as process:
        while not (orch.runs() and orch.runs()[0].results):
            assert process.poll() is None
            time.sleep(0.1)
        started = psutil.Process(process.pid).children(recursive=True)
        peers = set()
        for each in started:
            with suppress(psutil.NoSuchProcess):
                peers |= {connection.raddr.ip for connection in each.net_connections() if connection.raddr}
        # A terminal sends Ctrl-C to the whole process group.
        (os.killpg if stop is signal.SIGINT else os.kill)(process.pid, stop)
        assert b"Traceback" not in process.communicate()[1]
    (run,) = orch.runs()
    assert (process.returncode, run.state, [result.size_bytes for result in run.results]) == (130, "cancelled", [1024])
    assert peers <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"} and len(started) > 3
    _, alive = psutil.wait_procs(started, timeout=2)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpus 3", "the plan has 2 ranks"),
        ("--size 1X", "is not a size"),
        ("-b 1M -e 1K", "after its end"),
        ("-b 1 -e 1G -f 1.001", "over 1024 sizes"),
        ("--dtype float64", "not a supported data type"),
        ("--iters 0", "--iters is 0"),
        ("--threads 100", "multiple of 32"),
        ("--timeout nan", "--timeout is nan"),
        ("--min-busbw -1", "--min-busbw is -1"),
        ("--retries 1000", "--retries is 1000"),
        ("--packet ll128", "ll16 or ll8"),
        ("--tag 12", "mistaken for a run's id"),
        ("--share --exclusive", "Leave one out"),
        ("--tuned --split 2", "--tuned chooses"),
        ("--exclusive", "has no GPU"),
        ("--backend cuda", "Use --backend cpu"),
        ("--nodes 2", "needs 2 nodes"),
        ("--address nonsense", "HOST:PORT"),
    ],
)
def test_bad_usage_exits_with_2_and_stores_nothing(saved, flags, expected):
    assert expected in cli("submit", saved(FAMILIES["put"]), *flags.split(), status=2, **NO_GPU).stderr
    assert orch.runs() == []


def test_a_faulty_plan_is_refused_before_any_cluster_is_needed(saved):
    (run,) = cli_json("submit", saved(DEADLOCK), "--address", "nonsense", status=1)
    assert (run["state"], run["verdict"], run["findings"][0]["kind"], run["nodes"]) == (
        "failed",
        "error",
        "deadlock",
        0,
    )


def test_an_index_out_of_range_is_refused_with_its_place_even_unchecked():
    path = EXAMPLES / "findings" / "out-of-range.json"
    for flags, status in (([], 1), (["--no-check"], 2)):
        assert (
            "rank 0, thread block 0, op 3 (put): index out of range"
            in cli("submit", path, *flags, status=status).stderr
        )
