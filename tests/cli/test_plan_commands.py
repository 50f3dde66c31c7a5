import json
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

import orch
from tests.support.commands import cli, cli_json, cli_process
from tests.support.notation import reread
from tests.support.samples import (
    BUILT_INS,
    CORPUS,
    DEADLOCK,
    EXAMPLES,
    FAMILIES,
    needs_corpus,
)


def test_the_examples_are_what_plan_new_writes(tmp_path):
    for algo, ranks in (("direct", 16), ("twoshot", 8)):
        cli("plan", "new", "allreduce", "--gpus", ranks, "--algo", algo, "-o", tmp_path / "new.json")
        assert orch.load(tmp_path / "new.json").digest == orch.load(EXAMPLES / f"allreduce_{algo}_n{ranks}.json").digest


def test_algos_lists_every_built_in():
    assert [(row["collective"], row["algo"]) for row in cli_json("plan", "algos")] == BUILT_INS


@pytest.mark.parametrize("ranks", [5, 33, 64])
def test_built_ins_take_any_rank_count(ranks):
    assert orch.check(orch.new_plan("allreduce", ranks, "hierarchical")).verdict == "ok"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("hypercube --gpus 4", "not a collective"),
        ("allreduce --gpus 4 --root 1", "has no root"),
        ("gather --gpus 4 --root 4", "Give one from 0 to 3"),
        ("allreduce --gpus 65", "from 2 to 64"),
        ("allreduce --gpus 4 --algo tree", "Use one of direct"),
        ("allreduce --gpus 4 --nodes 3", "do not spread evenly"),
    ],
)
def test_plan_new_refuses_without_touching_the_file(tmp_path, arguments, expected):
    (kept := tmp_path / "kept.json").write_text("mine")
    assert expected in cli("plan", "new", *arguments.split(), "-o", kept, status=2).stderr
    assert kept.read_text() == "mine"


@needs_corpus
def test_convert_warns_of_upstream_limits(tmp_path):
    done = cli("plan", "convert", CORPUS / "v1/v070_allreduce_ring_n16.json", "-o", tmp_path / "new.json")
    assert "ops in a thread block, and MSCCL++ allows 64" in done.stderr
    assert "input_chunks" in json.loads((tmp_path / "new.json").read_text())["gpus"][0]


def test_show_gives_traffic_scratch_and_ops(saved):
    path = saved(FAMILIES["packets"])
    (summary,) = cli_json("plan", "show", path)
    assert (summary["traffic"], summary["scratch_ratio"]) == ([[0, 2], [2, 0]], 6)
    assert "recpkt s*[0] + i[1] -> i[1] s*[1]" in cli("plan", "show", path, "--rank", 1).stdout


def test_a_hostile_name_stays_text_in_the_terminal_and_the_drawing(saved, tmp_path):
    name = "[bold]<script>&\x1b[2J"
    path = saved(reread(replace(DEADLOCK, name=f"{name}é")))
    done = cli_process("plan", "show", path, "-o", tmp_path / "plan.svg", PYTHONIOENCODING="ascii")
    assert "[bold]<script>&\\x1b[2J" in done.stdout
    texts = [element.text for element in ElementTree.parse(tmp_path / "plan.svg").iter() if element.text]
    assert texts[0].startswith("[bold]<script>&")
    assert texts.count("wait") == 3  # in the legend, and stuck on each rank
