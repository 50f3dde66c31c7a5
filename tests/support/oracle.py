"""The collectives as plain NumPy, sharing no code with orch."""

import ml_dtypes
import numpy as np


def random_inputs(plan, elements_per_part, dtype, seed=0):
    """Small whole numbers, so that sums are exact in every type."""
    parts = plan.ranks if plan.collective in ("reducescatter", "alltoall") else 1
    values = np.random.default_rng(seed).integers(-7, 8, (plan.ranks, parts * elements_per_part))
    return list(values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype))


def expected_outputs(collective, inputs, reduction="sum"):
    stacked, ranks = np.stack(inputs), len(inputs)
    total = getattr(np, reduction)(stacked, axis=0).astype(stacked.dtype)
    return {
        "allreduce": lambda: [total] * ranks,
        "allgather": lambda: [stacked.ravel()] * ranks,
        "reducescatter": lambda: np.split(total, ranks),
        "alltoall": lambda: list(stacked.reshape(ranks, ranks, -1).swapaxes(0, 1).reshape(ranks, -1)),
        "sendrecv": lambda: list(np.roll(stacked, 1, axis=0)),
    }[collective]()


def assert_right(plan, inputs, outputs):
    for output, expected in zip(outputs, expected_outputs(plan.collective, inputs, plan.reduction), strict=True):
        assert output.dtype == expected.dtype
        np.testing.assert_array_equal(output.astype(np.float64), expected.astype(np.float64))
