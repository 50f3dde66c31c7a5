"""Element types and reductions, in NumPy's terms."""

from typing import Any

import numpy as np

from orch.dtypes import DataType

REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def numpy_type(dtype: DataType) -> np.dtype[Any]:
    if dtype.name != "bfloat16":
        return np.dtype(dtype.name)
    import ml_dtypes  # takes over a second, in the driver and again in each agent

    brain_float: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return brain_float
