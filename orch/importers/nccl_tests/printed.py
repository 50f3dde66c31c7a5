"""One test as nccl-tests recorded it, in either format."""

import math
import re
from typing import NamedTuple

from msgspec import Struct, field

# By nccl-tests' name, each type's name here and its bytes.
ELEMENTS = {
    "half": ("float16", 2),
    "bfloat16": ("bfloat16", 2),
    "float": ("float32", 4),
    "double": ("float64", 8),
    "char": ("int8", 1),
    "int": ("int32", 4),
    **{name: (name, 1) for name in ("f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2")},
    **{f"{sign}int{bits}": (f"{sign}int{bits}", bits // 8) for sign in ("", "u") for bits in (8, 32, 64)},
}


class Timing(NamedTuple):
    time_us: float | None
    algbw_gbps: float | None
    busbw_gbps: float | None
    check: float | None  # a count of wrong elements, or in old logs a rounding error. None: not checked


class Row(NamedTuple):
    size_bytes: int
    elements: int
    dtype: str
    redop: str | None  # "" for a blank cell, and None without the column
    root: int
    out_of_place: Timing | None
    in_place: Timing | None


class Device(NamedTuple):
    rank: int
    group: int
    pid: int
    host: str
    number: int
    bus: str
    model: str


class PrintedTest(Struct, kw_only=True):
    program: str | None = None
    gpus_per_process: int = 1
    devices: list[Device] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    counts_wrong: bool = True  # False where the column is `error`
    cpu_time: bool = False
    graphs: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    nccl_settings: dict[str, str] = field(default_factory=dict)
    finished: bool = False
    failure: str | None = None
    started: str = ""  # only JSON has this
    # Where it stood in its file, which is no part of its identity.
    line: int = 1
    hint: str = ""  # a program's name in the lines above it
    unread_lines: list[int] = field(default_factory=list)


def finite(value: str | float | None) -> float | None:
    """None for N/A, nan and inf."""
    try:
        number = float(value if value is not None else "nan")
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def nccl_version(code: int) -> str:
    """The code gained a digit with 2.9."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def program_in(text: str) -> str | None:
    found = re.search(r"(?<![a-z_])([a-z_]{1,30}?)_perf", text.lower())
    return found and found[1]
