"""Element types and reductions, in NumPy's terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orch.dtypes import DataType

REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def reduced(sources: Sequence[NDArray[Any]], reduction: str, divisor: int) -> NDArray[Any]:
    """In order. 16-bit numbers are combined in float32, and rounded once."""
    first, *others = sources
    wide = np.float32 if others and first.itemsize == 2 else first.dtype
    total = first.astype(wide)
    for source in others:
        REDUCTIONS[reduction](total, source.astype(wide, copy=False), out=total)
    return (divided(total, divisor) if divisor > 1 else total).astype(first.dtype, copy=False)


def divided(values: NDArray[Any], divisor: int) -> NDArray[Any]:
    """Floating-point types divide in float32. Whole numbers round towards zero, as in NCCL."""
    wide: Any = np.float64 if values.dtype.kind in "iu" else np.float32
    quotients: NDArray[Any] = (values.astype(wide) / wide(divisor)).astype(values.dtype)
    return quotients


def numpy_type(dtype: DataType) -> np.dtype[Any]:
    if dtype.name != "bfloat16":
        return np.dtype(dtype.carrier.name)
    import ml_dtypes  # takes over a second, in the driver and again in each agent

    brain_float: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return brain_float
