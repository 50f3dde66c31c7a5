import json
import re

import pytest

import orch
from orch.plans.ir import Take, simple_ops
from tests.support.in_process import fault_across, islands_of
from tests.support.oracle import assert_right, random_inputs
from tests.support.samples import ALGORITHM_FILES, EXAMPLES, FIXTURES, LARGE

each_example = pytest.mark.parametrize("path", ALGORITHM_FILES, ids=lambda path: path.stem)


def waits(plan):
    return sum(len(op.counters) for block in plan.blocks for op in simple_ops(block.ops) if isinstance(op, Take))


@each_example
@pytest.mark.parametrize("ranks", [4, 8, 16])
def test_the_examples_are_short_proved_and_right(path, ranks):
    assert len(path.read_text().splitlines()) < 40 and not re.search("signal|wait", path.read_text())
    plan = orch.load(path, gpus=ranks)
    order = "same-on-all-ranks" if plan.collective == "allreduce" else None
    assert orch.check(plan) == orch.Report(str(path), "ok", [], order)
    inputs = random_inputs(plan, 1237, "float16")
    assert_right(plan, inputs, orch.execute(plan, inputs))


@pytest.mark.parametrize(
    "options", [{"via": "packet", "lanes": 2}, {"via": "port", "lanes": 3}, {"pipeline": 64, "lanes": 2, "via": "port"}]
)
def test_packets_ports_lanes_and_pipelines_are_one_argument_each(options):
    plan = orch.load(EXAMPLES / "algorithms/double_binary_tree.py", gpus=5, **options)
    assert orch.check(plan).findings == []
    assert fault_across(plan, islands_of(5)) == fault_across(plan, islands_of(2, 3)) == ""


def test_no_built_in_waits_more_than_when_it_was_released():
    for name, (_, released) in json.loads((FIXTURES / "release_acae238_built_ins.json").read_text()).items():
        collective, algo, shape = name.split("_")
        ranks = int(shape[1:]) if shape[0] == "n" else int(shape.split("x")[0]) * int(shape.split("x")[1])
        algo = algo.replace("hierarchical", "onehop")  # which has the form of that release on any number of nodes
        if LARGE or ranks < 16:
            assert waits(orch.new_plan(collective, ranks, algo)) <= released, name


def test_a_wait_that_another_implies_is_left_out():
    b = orch.Builder("broadcast", 3)
    b.copy(b.input[0], [b.output[0], b.output[1]])
    b.copy(b.output[1], b.output[2])
    b.copy(b.output[0], b.scratch[2, 0], by=2)  # rank 2 must hear from 0, and one signal also shows that 0 has started
    by_rank = [
        waits(orch.Plan(name="", collective="", inplace=False, specs=(), blocks=(each,))) for each in b.plan().blocks
    ]
    assert by_rank == [2, 2, 2]


@pytest.mark.parametrize(
    ("example", "right", "wrong", "kind"),
    [
        (
            "halving_doubling",
            "b.input[rank ^ distance, owned]]",
            "b.input[rank ^ distance, 0:distance]]",
            "wrong-result",
        ),
        (
            "halving_doubling",
            "b.input[rank ^ distance, owned])",
            "b.input[rank ^ distance, 0:distance])",
            "wrong-result",
        ),
        ("double_binary_tree", "b.input[rank, tree] for", "b.input[rank, 0] for", "wrong-result"),
        ("double_binary_tree", "b.input[child, tree]", "b.input[child, tree + 1]", "out-of-range"),
        ("double_binary_tree", "b.copy(b.input[parent, tree]", "b.copy(b.input[parent, 1 - tree]", "wrong-result"),
        ("bruck_allgather", "b.scratch[rank, 0:count]", "b.scratch[rank, 1 : count + 1]", "wrong-result"),
        ("bruck_allgather", "b.output[rank, 0:rank]", "b.output[rank, 1 : rank + 1]", "wrong-result"),
        ("chain_broadcast", "b.input[receiver, chunk]", "b.input[receiver, 1 - chunk]", "wrong-result"),
    ],
)
def test_a_wrong_chunk_index_is_found_at_its_line(tmp_path, example, right, wrong, kind):
    text = (EXAMPLES / "algorithms" / f"{example}.py").read_text()
    (path := tmp_path / "mine.py").write_text(text.replace(right, wrong))
    line = f"{path}:{text[: text.index(right)].count(chr(10)) + 1}"
    (finding,) = orch.check(orch.load(path, gpus=8)).findings
    assert (finding.kind, finding.source) == (kind, line) and line in finding.message


def by_hand(leave_out=""):
    b = orch.Builder("allgather", 2, chunks=2, inplace=True, sync=False, lanes=2)
    for rank, peer in ((0, 1), (1, 0)):
        b.signal(rank, peer, relaxed=True)
        b.wait(rank, peer, relaxed=True)
        b.barrier(rank, [0, 1])
        for block in (0, 1):
            b.copy(b.output[rank, 2 * rank + block], b.output[peer, 2 * rank + block], block=block)
        b.signal(rank, rank, block=1)
        b.wait(rank, rank)
        if leave_out != "signal":
            b.signal(rank, peer)
        b.wait(rank, peer)
    return b


def test_an_expert_writes_the_synchronisation_by_hand_and_is_checked():
    assert orch.check(by_hand()).findings == []
    assert fault_across(by_hand().plan(), islands_of(2)) == ""
    finding, *_ = orch.check(by_hand("signal")).findings
    assert finding.kind == "deadlock" and finding.source.startswith(f"{__file__}:")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda b: b.copy(b.input[0, 0:2], b.output[1, 0]), "The lengths differ"),
        (lambda b: b.input[4], "there are 4 ranks"),
        (lambda b: b.input[0, 0.5], "Give a whole number"),
        (lambda b: b.input[0, ::2], "has a step"),
        (lambda b: b.scratch[0], "has no end"),
        (lambda b: b.copy(b.input, b.output[0]), "Give chunks of one rank"),
        (lambda b: b.reduce([b.input[0], 1], b.output[0]), "`sources` has 1"),
        (lambda b: b.copy(b.input[0], b.output[1], via="packets"), "Use one of memory"),
        (lambda b: b.signal(0, 1), "sync=False"),
        (lambda b: [b.copy(b.scratch[0, :1_000_000], b.scratch[1, :1_000_000]) for _ in range(3)], "past the limit"),
        (lambda b: orch.Builder("allreduce", 2, pipeline=100), "multiple of 16"),
    ],
)
def test_a_wrong_call_is_refused_at_once(call, expected):
    with pytest.raises(orch.OrchError, match=expected):
        call(orch.Builder("allreduce", 4, chunks=4))
