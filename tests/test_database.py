import csv
import io
import sqlite3
import subprocess
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

import orch
from orch.db import tables
from tests.conftest import cli, cli_json, command
from tests.notation import reread
from tests.samples import DEADLOCK


def test_the_migrations_build_the_current_schema(database):
    assert orch.runs() == []
    with sa.create_engine(f"sqlite:///{database}", poolclass=sa.NullPool).connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_several_commands_create_and_write_one_database_at_once(saved):
    # A plan that the checker refuses is stored as a failed run, with no need for Ray.
    arguments = command("submit", *[saved(DEADLOCK)] * 5)
    writers = [
        subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) for _ in range(4)
    ]
    assert not any("database" in writer.communicate()[1] for writer in writers)
    assert [run.id for run in orch.runs()] == list(range(20, 0, -1))


def test_a_database_from_a_newer_orch_is_refused_untouched(database):
    orch.runs()
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    before = database.read_bytes()
    assert "newer orch" in cli("runs", status=1).stderr
    assert database.read_bytes() == before


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("not a database, but long enough to have a header " * 9)
    assert "Cannot use the database" in cli("--db", notes, "runs", status=1).stderr
    assert notes.read_text().startswith("not a database")


def test_runs_are_found_by_id_tag_and_filter_and_plans_by_content(tmp_path):
    twin = reread(replace(DEADLOCK, threads=512))
    first, second = orch.submit(DEADLOCK, tags="a'; DROP TABLE runs; --"), orch.submit(twin, tags=["b", "c"])
    assert first.plan == second.plan and first.plan_digest != second.plan_digest
    assert orch.runs(plan=twin.digest[:8]) == orch.runs(tag="c") == orch.runs(limit=1) == [second]
    assert orch.runs(collective="AllGather", state="failed", ranks=2, plan="deadlock") == [second, first]
    assert orch.runs(collective="allreduce") == orch.runs(db=tmp_path / "other.db") == []
    assert [cli_json("show", name)[0]["id"] for name in (first.tags[0], "last", 1)] == [1, 2, 1]
    assert "There is no run 7" in cli("show", 7, status=2).stderr


@pytest.mark.parametrize("name", ['=HYPERLINK("x", "y")', "[red]a,b[/red]"])
def test_names_stay_text_in_tables_and_csv(name):
    orch.submit(reread(replace(DEADLOCK, name=name)))
    assert name in cli("runs").stdout
    (row,) = csv.DictReader(io.StringIO(cli("runs", "--csv").stdout))
    assert row["plan"] == (f"'{name}" if name[0] == "=" else name)
