import orch
from tests.support.commands import cli, cli_json
from tests.support.queueing import QUICK
from tests.support.samples import EXAMPLES


def test_each_node_and_pair_is_a_stored_run_and_two_nodes_are_too_few_to_judge():
    (diagnosis,) = cli_json(
        "survey", "allreduce", "--width", 2, "--tag", "night", *QUICK, status=3, ORCH_USER="operator"
    )
    assert (diagnosis["verdict"], diagnosis["suspects"], diagnosis["runs"]) == ("unclear", [], 3)
    pair, *alone, survey = orch.runs(tag="night", user="operator", state="succeeded")
    assert sorted(run.hosts for run in alone) == [["node0"], ["node1"]] and survey.kind == "survey"
    assert (pair.hosts, pair.ranks, pair.results[0].wrong) == (["node0", "node1"], 4, 0)
    assert survey.settings.stall_timeout == pair.settings.stall_timeout == 60
    assert cli_json("rerun", pair.id)[0]["nodes"] == 2
    assert "orch diagnose --tag survey-1" in cli("show", survey.id).stdout


def test_a_stall_timeout_that_is_given_is_kept():
    cli("survey", "--stall-timeout", 300, *QUICK, status=3)
    assert {run.settings.stall_timeout for run in orch.runs()} == {300}


def test_a_survey_that_cannot_work_is_refused_and_leaves_no_run():
    for arguments, cause in (
        (("--on", "node0", *QUICK), "needs 2 nodes"),
        (("--nodes", 1, *QUICK), "two nodes or more"),
        (("--width", "0"), "--width is '0'"),
        (("--tolerance", "100%"), "between 0% and 100%"),
        (("nccl:alltoall",), "has no GPU"),
        ((), "has no GPU"),
        (("--exclude", "node[0,7]", *QUICK), "--exclude node7 names no node"),
        (("--expect", "8x"), "--expect is"),
        ((EXAMPLES / "allreduce_direct_n16.json", "--width", 3), "16 ranks"),
        ((EXAMPLES / "findings" / "deadlock.json",), "deadlock"),
    ):
        assert cause in cli("survey", *arguments, status=2).stderr
    assert not orch.runs()


def test_what_is_expected_and_does_not_come_is_a_finding():
    (found,) = cli_json("survey", "--expect", 4, "--on", "node[0-2]", "--timeout", 8, *QUICK, status=1)
    named, nameless = found["suspects"]
    assert [(each["fault"], each["hosts"]) for each in (named, nameless)] == [("missing", ["node2"]), ("missing", [])]
    assert cli("diagnose", "--hosts", status=1).stdout == "node2\n" and "missing node node2" in cli("show", 1).stdout
