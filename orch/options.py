"""Checks the options that a caller gives, on the command line or from Python."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from orch.dtypes import data_type
from orch.errors import UsageError
from orch.records import Geometry, Settings
from orch.sizes import MAX_SIZES_PER_RUN, parse_size

_RANGES = {
    "iters": (1, 1_000_000),
    "warmup": (0, 1_000_000),
    "threads": (32, 1024),
    "split": (1, 128),
    "nodes": (1, 1024),
    "timeout": (0.001, 1_000_000),
    "min_busbw": (0, 1_000_000_000),
    "priority": (-1_000_000, 1_000_000),
    "retries": (0, 100),
}
_CHOICES = {"backend": ("auto", "cuda", "cpu"), "packet": ("ll16", "ll8"), "baseline": ("nccl",)}
_MAX_TAG_LENGTH = 200


def as_list(values: Any) -> list[Any]:
    """One value is as good as a list of one."""
    return (
        []
        if values is None
        else list(values)
        if isinstance(values, Iterable) and not isinstance(values, str)
        else [values]
    )


def make_settings(sizes: Any = (), **options: Any) -> Settings:
    options |= {name: as_list(options[name]) for name in ("on", "exclude", "callbacks") if name in options}
    options |= {name: str(options[name]).lower() for name in _CHOICES if options.get(name) is not None}
    if options.get("nsys") is not None:
        options["nsys"] = str(Path(options["nsys"]).absolute())
    if unknown := options.keys() - set(Settings.__struct_fields__):
        raise UsageError(f"{min(unknown)!r} is not an option. Use one of {', '.join(Settings.__struct_fields__)}.")
    try:
        settings = msgspec.convert(options | {"sizes": [parse_size(size) for size in as_list(sizes)]}, Settings)
    except msgspec.ValidationError as error:
        raise UsageError(f"An option has the wrong type: {error}") from None
    for name, (least, most) in _RANGES.items():
        if (value := getattr(settings, name)) is not None and not least <= value <= most:
            raise UsageError(f"--{name.replace('_', '-')} is {value}. Give a number from {least:,} to {most:,}.")
    for name, choices in _CHOICES.items():
        if (value := getattr(settings, name)) is not None and value not in choices:
            raise UsageError(f"--{name} is {value!r}. Use {' or '.join(choices)}.")
    if len(settings.sizes) > MAX_SIZES_PER_RUN:
        raise UsageError(f"A run has at most {MAX_SIZES_PER_RUN} sizes. Give fewer.")
    if settings.threads and settings.threads % 32:
        raise UsageError(f"--threads is {settings.threads}. Give a multiple of 32.")
    if settings.exclusive and (settings.share or settings.backend == "cpu"):
        other = "--share" if settings.share else "--backend cpu"
        raise UsageError(f"--exclusive gives each rank its own GPU, which {other} contradicts. Leave one out.")
    for callback in settings.callbacks:
        if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", callback):
            raise UsageError(f"--callback is {callback!r}. Give MODULE:FUNCTION, as in my_tools.timing:on_event.")
    if settings.tuned and settings.geometry != Geometry():
        raise UsageError("--tuned chooses --threads, --split and --packet itself. Leave them out, or leave it out.")
    return msgspec.structs.replace(settings, dtype=data_type(settings.dtype).name)


@functools.cache
def make_geometry(threads: int | None, split: int, packet: str) -> Geometry:
    return make_settings(threads=threads, split=split, packet=packet).geometry


def check_tags(tags: Sequence[str]) -> None:
    for tag in tags:
        if not isinstance(tag, str) or not 0 < len(tag) <= _MAX_TAG_LENGTH or not tag.isprintable():
            raise UsageError(f"The tag {tag!r:.80} cannot be used. Give 1 to {_MAX_TAG_LENGTH} printable characters.")
        if tag == "last" or tag.isdigit():
            raise UsageError(f"The tag {tag!r} would be mistaken for a run's id or for 'last'. Add a letter to it.")
