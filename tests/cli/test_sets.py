"""A night's runs as one thing: tags, users, reports on many, and moving a history."""

import json

import pytest

import orch
from tests.support import stored
from tests.support.commands import cli, cli_json
from tests.support.samples import FAMILIES, FIXTURES

TIMES = {1024: 3, 1 << 20: 10}


def night(tag, slow=(), failed=(), hosts="abc"):
    for host in hosts:
        times = {size: time * (1.2 if host in slow else 1) for size, time in TIMES.items() if host not in failed}
        stored.store(times, stored.agents_on(host), tags=[tag], state="failed" if host in failed else "succeeded")


def test_two_tags_pair_their_like_runs_and_gate_on_those():
    night("monday")
    night("tuesday", hosts="dcb")
    night("wednesday", slow="b")
    night("thursday", failed="c")
    (found,) = cli_json("compare", "--tags", "monday", "tuesday", status=1)
    assert found["missing"] == [{"host": "a", "base_gpus": 2, "gpus": None}]
    assert [(pair["base"], pair["run"]) for pair in found["pairs"]] == [(3, 5), (2, 6)]
    assert (found["only_in_base"], found["only_in_tag"]) == ([1], [4])
    (found,) = cli_json("compare", "--tags", "monday", "wednesday", status=1)
    assert [pair["run"] for pair in found["pairs"] if pair["slower"]] == [8]
    assert cli_json("compare", "--tags", "monday", "thursday", status=1)[0]["failed"] == [12]
    assert "3 runs have the tag 'monday'" in cli("compare", "monday", "wednesday").stderr
    assert "The base, run 12, failed" in cli("compare", 12, 3, status=2).stderr


@pytest.mark.usefixtures("either_database")
def test_tags_are_added_and_removed():
    night("draft")
    cli("tag", 1, "last", "--add", "'; --", "--remove", "draft")
    assert [run.tags for run in orch.runs()] == [["'; --"], ["draft"], ["'; --"]]
    assert "no run 9" in cli("tag", 2, 9, "--add", "x", status=2).stderr and not orch.runs(tag="x")


def test_last_is_the_callers_own_and_runs_with_no_user_are_everyones(monkeypatch):
    stored.restore(FIXTURES / "schema_0001.sql")
    ids = {}
    for user in ("one", "two"):
        monkeypatch.setenv("ORCH_USER", user)
        ids[user] = stored.store(TIMES)
    assert [cli_json("show", "last", ORCH_USER=user)[0]["id"] for user in ("one", "two", "new")] == [
        *(ids["one"], ids["two"], ids["one"] - 1)
    ]
    assert {run["user"] for run in cli_json("runs", "--user", "one")} == {"one", None}


def everything(url):
    runs = cli_json("runs", "--limit", 0, "--db", url)
    commands = [("show", run["id"], "--ranks") for run in runs] + [("logs", run["id"]) for run in runs]
    commands += [
        ("explain", "traced", "--json"),
        ("best", "allreduce", "--json"),
        ("sql", "SELECT count(*) AS n FROM v_trials"),
    ]
    return runs, [cli(*command, "--db", url).stdout for command in commands]


def test_a_history_goes_to_postgresql_and_back_unchanged(postgres, database, tmp_path):
    stored.restore(sorted(FIXTURES.glob("schema_*.sql"))[-1])
    newest = stored.store(TIMES)
    cli("prune", "--id", newest, "--yes")
    before, there, back = everything(database), postgres.new_database(), tmp_path / "back.db"
    cli("db", "copy", there)
    cli("db", "copy", back, "--db", there)
    assert everything(there) == everything(back) == before
    traces = [tmp_path / "before.json", tmp_path / "back.json"]
    for url, path in zip((database, back), traces, strict=True):
        cli("trace", "traced", "-o", path, "--db", url)
    assert json.loads(traces[0].read_text()) == json.loads(traces[1].read_text())
    assert "is not empty" in cli("db", "copy", there, status=2).stderr
    assert [orch.submit(FAMILIES["put"], detach=True, db=url).id for url in (there, back)] == [newest + 1] * 2


def test_show_offers_no_trace_that_was_pruned():
    stored.restore(FIXTURES / "schema_0001.sql")
    assert "orch explain" in cli("show", "traced").stdout
    cli("prune", "--tag", "traced", "--traces", "--yes")
    assert "orch explain" not in cli("show", "traced").stdout
