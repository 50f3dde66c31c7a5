"""The queue under load, on SQLite and PostgreSQL: a crowd of submitters, a long queue, and an idle dispatcher.

python -m benchmarks.queue
"""

import os
import statistics
import time
from tempfile import TemporaryDirectory

import orch
from orch.db import tables
from orch.db.database import Database
from tests.support.commands import cli_process
from tests.support.queueing import PLAN, QUICK, await_in_turn, full_cluster, submit_crowd
from tests.support.samples import EXAMPLES
from tests.support.servers import named, postgres_server, service, service_family

QUEUED = 10_000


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
        cli_process(*arguments)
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
        cli_process("down")


def main() -> None:
    with TemporaryDirectory() as home, postgres_server() as postgres:
        os.environ["ORCH_HOME"] = home
        for name, url in (("SQLite", f"{home}/orch.db"), ("PostgreSQL", postgres.new_database())):
            os.environ["ORCH_DB_URL"] = url
            with service():
                print(f"{name}\n  the idle dispatcher: {dispatcher_load()}")
                with full_cluster():
                    ids = submit_crowd(6, 5)
                runs = await_in_turn(ids)
                seconds = (max(run.finished_at for run in runs) - runs[0].attempts[0].started_at).total_seconds()
                print(f"  {len(runs)} runs from 6 processes ran once each, in order of priority, in {seconds:.0f} s")
                long_queue()


if __name__ == "__main__":
    main()
