"""Checks what a caller asks for, and works out the sizes that a run covers."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from orch.dtypes import DATA_TYPES, data_type
from orch.errors import UsageError
from orch.plans.ir import Plan
from orch.plans.layout import PACKET_DATA_BYTES, usable_size
from orch.records import Settings, Skipped
from orch.sizes import MAX_SIZE, MAX_SIZES_PER_RUN, format_size, parse_size

_RANGES = {
    "iters": (1, 1_000_000),
    "warmup": (0, 1_000_000),
    "threads": (32, 1024),
    "split": (1, 128),
    "nodes": (1, 1024),
    "timeout": (0.001, 1_000_000),
}
_CHOICES = {"backend": ("auto", "cuda", "cpu"), "packet": tuple(PACKET_DATA_BYTES), "baseline": ("nccl",)}
_MAX_TAG_LENGTH = 200
_DEFAULT_SWEEPS = {
    ("cuda", "Simple"): ("1K", "16K", "256K", "4M", "64M"),
    ("cuda", "LL"): ("1K", "4K", "16K", "64K", "256K", "1M"),
    ("cpu", "Simple"): ("1K", "32K", "1M"),
    ("cpu", "LL"): ("1K", "8K", "64K"),
}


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
    options |= {name: as_list(options[name]) for name in ("on", "exclude") if name in options}
    options |= {name: str(options[name]).lower() for name in _CHOICES if options.get(name) is not None}
    if unknown := options.keys() - set(Settings.__struct_fields__):
        raise UsageError(f"{min(unknown)!r} is not an option. Use one of {', '.join(Settings.__struct_fields__)}.")
    try:
        settings = msgspec.convert(options | {"sizes": [parse_size(size) for size in as_list(sizes)]}, Settings)
    except msgspec.ValidationError as error:
        raise UsageError(f"An option has the wrong type: {error}") from None
    for name, (least, most) in _RANGES.items():
        if (value := getattr(settings, name)) is not None and not least <= value <= most:
            raise UsageError(f"--{name} is {value}. Give a number from {least:,} to {most:,}.")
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
    return msgspec.structs.replace(settings, dtype=data_type(settings.dtype).name)


def check_tags(tags: Sequence[str]) -> None:
    for tag in tags:
        if not isinstance(tag, str) or not 0 < len(tag) <= _MAX_TAG_LENGTH or not tag.isprintable():
            raise UsageError(f"The tag {tag!r:.80} cannot be used. Give 1 to {_MAX_TAG_LENGTH} printable characters.")
        if tag == "last" or tag.isdigit():
            raise UsageError(f"The tag {tag!r} would be mistaken for a run's id or for 'last'. Add a letter to it.")


def require_ranks(plan: Plan, gpus: int | None) -> None:
    if gpus is not None and gpus != plan.ranks:
        raise UsageError(
            f"{plan.origin}: the plan has {plan.ranks} ranks in its 'gpus' list, but --gpus is {gpus}. "
            f"Use --gpus {plan.ranks}, or a plan written for {gpus}."
        )


def resolve_sizes(plan: Plan, settings: Settings, backend: str) -> tuple[list[int], list[Skipped]]:
    """The real sizes to run, and the requested ones that cannot run."""
    element = DATA_TYPES[settings.dtype].size
    sizes: list[int] = []
    skipped = []
    for asked in dict.fromkeys(settings.sizes or _default_sweep(plan, backend, element)):
        size = usable_size(plan, asked, element)
        if not size:
            skipped.append(Skipped(asked, f"less than one {settings.dtype} element for each rank"))
        elif size < plan.min_size:
            skipped.append(Skipped(asked, f"outside the plan's bounds: below {format_size(plan.min_size)}"))
        elif size > plan.max_size:
            skipped.append(Skipped(asked, f"outside the plan's bounds: above {format_size(plan.max_size)}"))
        elif size not in sizes:
            sizes.append(size)
    return sizes, skipped


def _default_sweep(plan: Plan, backend: str, element: int) -> list[int]:
    sweep = [parse_size(size) for size in _DEFAULT_SWEEPS[backend, plan.protocol]]
    within = [size for size in sweep if max(plan.min_size, 1) <= usable_size(plan, size, element) <= plan.max_size]
    # Otherwise the nearest size that the plan allows, rounded away from the bound that it would cross.
    nearest = plan.max_size if plan.max_size < sweep[0] else -usable_size(plan, -max(plan.min_size, 1), element)
    return within or [min(nearest, MAX_SIZE)]
