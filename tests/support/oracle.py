"""The collectives as plain NumPy, sharing no code with orch."""

import ml_dtypes
import numpy as np


def random_inputs(plan, elements_per_part, dtype, seed=0):
    """Small whole numbers, so that sums are exact in every type."""
    parts = plan.ranks if plan.collective in ("reducescatter", "alltoall", "scatter") else 1
    values = np.random.default_rng(seed).integers(-7, 8, (plan.ranks, parts * elements_per_part))
    return list(values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype))


def near_the_largest_number(plan):
    """Yields inputs of each floating-point type whose sum overflows, with the first rank's exact average."""
    parts = plan.ranks if plan.collective == "reducescatter" else 1
    for dtype, large in ((np.float16, 2.0**15), (ml_dtypes.bfloat16, 2.0**127), (np.float32, 2.0**127)):
        values = np.resize([large, -1.5 * large, 3], 101).astype(dtype)
        yield [np.tile(values, parts)] * plan.ranks, values


def reduced(stacked, reduction):
    if reduction != "avg":
        return getattr(np, reduction)(stacked, axis=0).astype(stacked.dtype)
    total = reduced(stacked, "sum")
    if total.dtype.kind in "iu":
        return np.sign(total) * (np.abs(total) // total.dtype.type(len(stacked)))
    return (total.astype(np.float32) / np.float32(len(stacked))).astype(total.dtype)


def expected_outputs(collective, inputs, reduction="sum", root=0):
    """A rank with no result has zeros."""
    stacked, ranks = np.stack(inputs), len(inputs)

    def only_at_root(result):
        return [result if rank == root else np.zeros_like(result) for rank in range(ranks)]

    return {
        "allreduce": lambda: [reduced(stacked, reduction)] * ranks,
        "allgather": lambda: [stacked.ravel()] * ranks,
        "reducescatter": lambda: np.split(reduced(stacked, reduction), ranks),
        "alltoall": lambda: list(stacked.reshape(ranks, ranks, -1).swapaxes(0, 1).reshape(ranks, -1)),
        "sendrecv": lambda: list(np.roll(stacked, 1, axis=0)),
        "broadcast": lambda: [stacked[root]] * ranks,
        "reduce": lambda: only_at_root(reduced(stacked, reduction)),
        "gather": lambda: only_at_root(stacked.ravel()),
        "scatter": lambda: np.split(stacked[root], ranks),
    }[collective]()


def assert_right(plan, inputs, outputs, op=None):
    wanted = expected_outputs(plan.collective, inputs, op or plan.reduction, plan.root)
    for output, expected in zip(outputs, wanted, strict=True):
        assert output.dtype == expected.dtype
        np.testing.assert_array_equal(output.astype(np.float64), expected.astype(np.float64))
