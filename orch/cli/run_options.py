"""The size, data type and placement options that `submit` and `tune` share."""

from typing import Annotated

import typer

from orch.errors import UsageError
from orch.sizes import parse_size, size_sweep

Gpus = Annotated[int | None, typer.Option("--gpus", metavar="N", help="The number of ranks. Default: the plan's.")]
Sizes = Annotated[list[str] | None, typer.Option("--size", metavar="S", help="A message size, such as 1M. Repeatable.")]
First = Annotated[str | None, typer.Option("-b", "--minbytes", metavar="S", help="A sweep's first size.")]
Last = Annotated[str | None, typer.Option("-e", "--maxbytes", metavar="S", help="A sweep's last size.")]
Factor = Annotated[float | None, typer.Option("-f", "--stepfactor", metavar="F", help="A sweep's factor. Default: 2.")]
Dtype = Annotated[str, typer.Option("--dtype", metavar="TYPE", help="float16, bfloat16, float32, int32 or uint32.")]
Iters = Annotated[int | None, typer.Option("--iters", metavar="N", help="Timed launches a size. Default: by its time.")]
Warmup = Annotated[int | None, typer.Option("--warmup", metavar="N", help="Launches before the timing.")]
Backend = Annotated[str, typer.Option("--backend", metavar="NAME", help="auto, cuda or cpu.")]
Share = Annotated[bool, typer.Option("--share", help="Let ranks share GPUs if there are too few.")]
Exclusive = Annotated[bool, typer.Option("--exclusive", help="Refuse unless each rank gets a GPU.")]
Nodes = Annotated[int | None, typer.Option("--nodes", metavar="N", help="Spread the ranks over exactly N nodes.")]
On = Annotated[list[str] | None, typer.Option("--on", metavar="HOST", help="Use only these hosts. Repeatable.")]
Exclude = Annotated[list[str] | None, typer.Option("--exclude", metavar="HOST", help="Avoid this host. Repeatable.")]


def requested_sizes(sizes: list[str] | None, first: str | None, last: str | None, factor: float | None) -> list[int]:
    listed = [parse_size(size) for size in sizes or ()]
    if factor is not None and not (first or last):
        raise UsageError("-f is the step of a sweep. Give its ends too, as in -b 1K -e 1G.")
    if not (first or last):
        return listed
    end = parse_size(last or first or "")
    return listed + size_sweep(parse_size(first) if first else min(1024, end), end, 2 if factor is None else factor)
