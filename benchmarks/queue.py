"""The queue under load, on SQLite and PostgreSQL: a crowd of submitters, a long queue, and an idle dispatcher.

python -m benchmarks.queue
"""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import orch
from orch.db import tables
from orch.db.database import Database
from tests.support.servers import ORCH, eventually, named, orch_output, postgres_server, service, service_family

EXAMPLES = Path(__file__).parents[1] / "examples"
PLAN = EXAMPLES / "findings" / "allgather.json"
QUICK = ("--backend", "cpu", "--size", "1K", "--iters", "1", "--warmup", "0")
QUEUED = 10_000
_GATE = """import pathlib, time
def hold(event):
    if (event.name, event.phase) == ("measure", "enter") and event.size_bytes >= {size}:
        while pathlib.Path({path!r}).exists():
            time.sleep(0.05)
"""


@contextmanager
def gate(from_size: int = 0) -> Iterator[tuple[str, ...]]:
    """Yields the options that make a run hang at that size, until the way out. Changes the working folder."""
    before = Path.cwd()
    with TemporaryDirectory() as folder:
        (closed := Path(folder, "closed")).touch()
        # The module outlives this folder, for runs that resume later.
        module = Path(os.environ["ORCH_HOME"], f"gate_{Path(folder).name}.py")
        module.write_text(_GATE.format(size=from_size, path=str(closed)))
        os.chdir(module.parent)
        try:
            yield "--callback", f"{module.stem}:hold"
        finally:
            os.chdir(before)


@contextmanager
def full_cluster() -> Iterator[None]:
    """Holds every CPU of the service's one node, so that later runs wait."""
    (node,) = json.loads(orch_output("status", "--json"))["service"]["nodes"]
    with gate() as hanging:
        orch_output("submit", *[PLAN] * node["cpus"], "--detach", *QUICK, *hanging)
        eventually(lambda: len(orch.runs(state="running")) == node["cpus"])
        yield


def crowd(submitters: int, runs_each: int) -> list[orch.Run]:
    """Returns the runs in the order that they started, having checked that each ran once, and in its turn."""
    with full_cluster():
        commands = [
            [*ORCH, "submit", *[PLAN] * runs_each, "--detach", "--json", "-q", f"--priority={number % 3 - 1}", *QUICK]
            for number in range(submitters)
        ]
        outputs = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        ids = [json.loads(line)["id"] for process in outputs for line in process.communicate()[0].splitlines()]
    assert len(set(ids)) == submitters * runs_each
    runs = sorted(map(orch.wait, ids), key=lambda run: run.attempts[0].started_at)
    assert {(run.state, len(run.attempts), len(run.results)) for run in runs} == {("succeeded", 1, 1)}
    assert runs == sorted(runs, key=lambda run: (-run.settings.priority, run.id))
    return runs


def dispatcher_load(seconds: float = 30) -> str:
    (dispatcher,) = named(service_family(), "service.dispatcher")
    time.sleep(3)
    before = sum(dispatcher.cpu_times()[:2])
    time.sleep(seconds)
    return f"{(sum(dispatcher.cpu_times()[:2]) - before) / seconds:.1%} of a core"


def median_seconds(*arguments: object) -> str:
    times = []
    for _ in range(7):
        started = time.perf_counter()
        orch_output(*arguments)
        times.append(time.perf_counter() - started)
    return f"{statistics.median(times):.2f} s (slowest of 7: {max(times):.2f})"


def long_queue() -> None:
    database = Database()
    with full_cluster():
        model = orch.submit(PLAN, detach=True, backend="cpu").id
        with database.transaction() as connection:
            row = connection.execute(tables.runs.select().where(tables.runs.c.id == model)).one()._asdict()
            del row["id"]
            connection.execute(tables.runs.insert(), [row] * QUEUED)
        plan = EXAMPLES / "allreduce_direct_n16.json"
        print(f"  with {QUEUED:,} queued, submit --detach: {median_seconds('submit', plan, '--detach', *QUICK)}")
        print(f"  status: {median_seconds('status')}")
        print(f"  the dispatcher, with a full cluster: {dispatcher_load()}")
        orch_output("down")


def main() -> None:
    with TemporaryDirectory() as home, postgres_server() as postgres:
        os.environ["ORCH_HOME"] = home
        for name, url in (("SQLite", f"{home}/orch.db"), ("PostgreSQL", postgres.new_database())):
            os.environ["ORCH_DB_URL"] = url
            with service():
                print(f"{name}\n  the idle dispatcher: {dispatcher_load()}")
                runs = crowd(6, 5)
                seconds = (max(run.finished_at for run in runs) - runs[0].attempts[0].started_at).total_seconds()
                print(f"  {len(runs)} runs from 6 processes ran once each, in order of priority, in {seconds:.0f} s")
                long_queue()


if __name__ == "__main__":
    main()
