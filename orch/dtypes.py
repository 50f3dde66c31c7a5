"""The element types that plans run on."""

from typing import NamedTuple

from orch.errors import UsageError


class DataType(NamedTuple):
    name: str
    size: int
    exact_up_to: int  # every whole number of at most this magnitude is represented exactly


DATA_TYPES = {
    dtype.name: dtype
    for dtype in (
        DataType("float16", 2, 1 << 11),
        DataType("bfloat16", 2, 1 << 8),
        DataType("float32", 4, 1 << 24),
        DataType("int32", 4, 1 << 30),
        DataType("uint32", 4, 1 << 30),
    )
}


def data_type(name: str) -> DataType:
    if name.lower() not in DATA_TYPES:
        raise UsageError(f"{name!r} is not a supported data type. Use one of {', '.join(DATA_TYPES)}.")
    return DATA_TYPES[name.lower()]
