import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

import orch
from orch.plans.algorithms import algorithms_for, is_outdated, usually_in_place
from orch.plans.formats.document import parse_document
from tests.support.in_process import fault_across, islands_of
from tests.support.oracle import assert_right, expected_outputs, near_the_largest_number, random_inputs
from tests.support.samples import DTYPES, FAMILIES, IN_TWO_FORMS, LARGE, ROOTED

REDUCING = [(name, algo) for name in ("allreduce", "reducescatter", "reduce") for algo in algorithms_for(name)]


@pytest.mark.parametrize("collective", ROOTED)
@pytest.mark.parametrize("ranks", [2, 3, 8, 16])
def test_rooted_collectives_are_right_at_any_root_on_one_island_and_on_two(collective, ranks):
    for turn, root in enumerate(sorted({0, ranks // 2, ranks - 1})):
        for algo in ("direct", "packet") if LARGE or ranks < 16 else [("direct", "packet")[turn % 2]]:
            plan = orch.new_plan(collective, ranks, algo, root=root)
            inputs = random_inputs(plan, 101, "float16")
            assert_right(plan, inputs, orch.execute(plan, inputs))
            assert fault_across(plan, islands_of(ranks // 2, ranks - ranks // 2)) == ""


def test_a_broadcast_that_misses_a_rank_is_wrong_in_the_checker_and_in_the_data_check():
    b = orch.Builder("broadcast", 4, root=1, inplace=True)
    b.copy(b.input[1], [b.input[0], b.input[3]])
    (finding,) = orch.check(b).findings
    assert finding.kind == "wrong-result" and "of rank 2" in finding.message
    assert "on rank 2" in fault_across(b.plan(), islands_of(4), check=False)


@pytest.mark.parametrize("collective", ROOTED)
def test_a_file_that_records_no_root_has_it_read_from_its_ops_or_given(collective):
    plan = orch.new_plan(collective, 4, root=2)
    document = parse_document(plan.source, "")
    with pytest.raises(orch.OrchError, match="written for the root 2"):
        orch.load(document, root=1)
    del document["root"]
    assert orch.load(document).digest == plan.digest
    assert orch.check(orch.load(document, root=1)).verdict == "error"


@pytest.mark.parametrize("op", ["sum", "avg", "min", "max"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_reduction_is_chosen_at_the_call(op, dtype):
    for collective, algo in (("allreduce", "twoshot"), ("reducescatter", "ring"), ("reduce", "direct")):
        plan = orch.new_plan(collective, 3, algo)
        inputs = random_inputs(plan, 77, dtype)
        assert_right(plan, inputs, orch.execute(plan, inputs, op=op), op)
    assert fault_across(plan, islands_of(1, 2), dtype=dtype, op=op) == ""


@pytest.mark.parametrize(("collective", "algo"), REDUCING)
@pytest.mark.parametrize("inplace", [False, True])
def test_an_average_does_not_overflow_in_any_plan(collective, algo, inplace):
    plan = orch.new_plan(collective, 6, algo, inplace=inplace)
    for inputs, expected in near_the_largest_number(plan):
        np.testing.assert_array_equal(orch.execute(plan, inputs, op="avg")[0], expected)
    assert fault_across(plan, islands_of(3, 3), op="avg") == ""


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("algo", ["oneshot", "ring"])
def test_a_nan_loses_a_minimum_and_a_maximum_as_in_nccl(op, algo):
    inputs = list(np.array([[np.nan, 1, np.nan], [2, np.nan, np.nan]], np.float16))
    np.testing.assert_array_equal(orch.execute(orch.new_plan("allreduce", 2, algo), inputs, op=op)[0], [2, 1, np.nan])


@pytest.mark.parametrize(("collective", "algo"), IN_TWO_FORMS)
def test_a_built_in_is_sound_and_right_in_its_other_form(collective, algo):
    inplace = not usually_in_place(collective, algo)
    plan = orch.new_plan(collective, 4, algo, inplace=inplace)
    assert (plan.inplace, orch.check(plan).verdict, is_outdated(plan)) == (inplace, "ok", False)
    inputs = random_inputs(plan, 101, "float16")
    assert_right(plan, inputs, orch.execute(plan, inputs))


@pytest.mark.parametrize("algo", algorithms_for("allreduce"))
def test_every_rank_gets_the_same_bits_and_one_op_rounds_once(algo):
    inputs = np.random.default_rng(0).standard_normal((8, 4096)).astype(ml_dtypes.bfloat16)
    outputs = orch.execute(orch.new_plan("allreduce", 8, algo), list(inputs))
    assert len({output.tobytes() for output in outputs}) == 1
    exact = inputs.astype(np.float64).sum(axis=0)
    error, least = (np.abs(each.astype(np.float64) - exact).mean() for each in (outputs[0], exact.astype(inputs.dtype)))
    assert (error <= 1.05 * least) == (algo not in ("ring", "hierarchical", "onehop"))


def test_the_data_check_tells_reductions_apart(monkeypatch):
    monkeypatch.setattr("orch.plans.lowering.lower.with_reduction", lambda made, op: replace(made, reduction=op))
    assert all(fault_across(FAMILIES["reduce"], islands_of(2), op=op) for op in ("avg", "min", "max"))


@pytest.mark.parametrize(
    ("family", "op", "expected"),
    [("put", "max", "only moves data"), ("min", "sum", "its ops take the min"), ("reduce", "prod", "Use one of sum")],
)
def test_a_reduction_that_does_not_fit_is_refused(family, op, expected):
    with pytest.raises(orch.OrchError, match=expected):
        orch.execute(FAMILIES[family], [np.ones(4, np.int32)] * 2, op=op)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "complex128", "S3", ml_dtypes.float8_e4m3fn])
def test_any_type_is_moved_bit_for_bit(dtype):
    random = np.random.default_rng(0)
    inputs = [np.frombuffer(random.bytes(111 * np.dtype(dtype).itemsize), dtype) for _ in range(3)]
    for collective in ("allgather", "alltoall", "broadcast", "gather", "scatter"):
        outputs = orch.execute(orch.new_plan(collective, 3, "packet"), inputs)
        assert {output.dtype for output in outputs} == {np.dtype(dtype)}
        assert [each.tobytes() for each in outputs] == [each.tobytes() for each in expected_outputs(collective, inputs)]


@pytest.mark.parametrize("dtype", ["fp8", "int16", "int64"])
def test_runs_check_types_that_are_only_moved(dtype):
    assert fault_across(orch.new_plan("alltoall", 3), islands_of(1, 2), dtype=dtype) == ""
    assert "wrong element" in fault_across(orch.Builder("alltoall", 3).plan(), islands_of(3), dtype=dtype, check=False)
