"""Runs that hang on request, and a crowd of submitters."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import orch
from tests.support.commands import cli, cli_json, command
from tests.support.samples import EXAMPLES
from tests.support.servers import eventually

PLAN = EXAMPLES / "findings" / "allgather.json"
QUICK = ("--backend", "cpu", "--size", "1K", "--iters", "1", "--warmup", "0")
_GATE = """import pathlib, time
def hold(event):
    if (event.name, event.phase) == ("measure", "enter") and event.size_bytes >= {size}:
        while pathlib.Path({path!r}).exists():
            time.sleep(0.05)
"""


_STOP = """import os, pathlib, signal
def hold(event):
    if (event.name, event.phase) == ("measure", "enter") and event.rank and pathlib.Path({path!r}).exists():
        pathlib.Path({path!r}).unlink()
        os.kill(os.getpid(), signal.SIGSTOP)
"""


@contextmanager
def _callback(source: str, **fields: object) -> Iterator[tuple[str, ...]]:
    """`source` is given the path of a file that lasts until the way out. Changes the working folder."""
    before = Path.cwd()
    with TemporaryDirectory() as folder:
        (closed := Path(folder, "closed")).touch()
        # The module outlives this folder, for runs that resume later.
        module = Path(os.environ["ORCH_HOME"], f"gate_{Path(folder).name}.py")
        module.write_text(source.format(path=str(closed), **fields))
        os.chdir(module.parent)
        try:
            yield "--callback", f"{module.stem}:hold"
        finally:
            os.chdir(before)


def gate(from_size: int = 0) -> AbstractContextManager[tuple[str, ...]]:
    """Yields the options that make a run hang at that size, until the way out."""
    return _callback(_GATE, size=from_size)


@contextmanager
def stopping_once(stall_s: int = 3) -> Iterator[tuple[object, ...]]:
    """Yields the options with which the second agent stops as its peer begins to time, in the first attempt."""
    with _callback(_STOP) as callback:
        yield *callback, "--stall-timeout", stall_s, "--retries", 1


@contextmanager
def full_cluster() -> Iterator[None]:
    """Holds every CPU of the service's one node, so that later runs wait."""
    (node,) = cli_json("status")[0]["service"]["nodes"]
    with gate() as hanging:
        cli("submit", *[PLAN] * node["cpus"], "--detach", *QUICK, *hanging)
        eventually(lambda: len(orch.runs(state="running")) == node["cpus"])
        yield


def submit_crowd(submitters: int, runs_each: int) -> list[int]:
    """From as many processes at once, while nothing can start."""
    commands = [
        command("submit", *[PLAN] * runs_each, "--detach", "--json", "-q", f"--priority={number % 3 - 1}", *QUICK)
        for number in range(submitters)
    ]
    outputs = [subprocess.Popen(each, stdout=subprocess.PIPE) for each in commands]
    ids = [json.loads(line)["id"] for process in outputs for line in process.communicate()[0].splitlines()]
    assert len(set(ids)) == submitters * runs_each
    return ids


def await_in_turn(ids: list[int]) -> list[orch.Run]:
    """Returns the runs in the order that they started, having checked that each ran once, and in its turn."""
    runs = sorted(map(orch.wait, ids), key=lambda run: run.attempts[0].started_at)
    assert {(run.state, len(run.attempts)) for run in runs} == {("succeeded", 1)}
    assert runs == sorted(runs, key=lambda run: (-run.settings.priority, run.id))
    return runs
