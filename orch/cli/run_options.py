"""The options that `submit`, `tune` and `rerun` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from orch.errors import UsageError
from orch.sizes import parse_size, size_sweep

if TYPE_CHECKING:
    from orch.records import Settings

Gpus = Annotated[int | None, typer.Option("--gpus", metavar="N", help="The number of ranks. Default: the plan's.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="T", help="A name for the run. Repeatable.")]
Detach = Annotated[bool, typer.Option("--detach", help="Queue the work for the service, and return.")]
Repeated = list[str] | None


@dataclass
class RunOptions:
    """Sizes, data type, placement and the queue."""

    size: Annotated[Repeated, typer.Option(metavar="S", help="A message size, such as 1M. Repeatable.")] = None
    first: Annotated[str | None, typer.Option("-b", "--minbytes", metavar="S", help="A sweep's first size.")] = None
    last: Annotated[str | None, typer.Option("-e", "--maxbytes", metavar="S", help="A sweep's last size.")] = None
    factor: Annotated[float | None, typer.Option("-f", "--stepfactor", metavar="F", help="Its step. Default: 2.")] = (
        None
    )
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="float16, bfloat16, float32, int32 or uint32.")] = "float16"
    iters: Annotated[int | None, typer.Option(metavar="N", help="Timed launches a size. Default: by its time.")] = None
    warmup: Annotated[int | None, typer.Option(metavar="N", help="Launches before the timing.")] = None
    backend: Annotated[str, typer.Option(metavar="NAME", help="auto, cuda or cpu.")] = "auto"
    share: Annotated[bool, typer.Option("--share", help="Let ranks share GPUs if there are too few.")] = False
    exclusive: Annotated[bool, typer.Option("--exclusive", help="Refuse unless each rank gets a GPU.")] = False
    nodes: Annotated[int | None, typer.Option(metavar="N", help="Spread the ranks over exactly N nodes.")] = None
    on: Annotated[Repeated, typer.Option(metavar="HOST", help="Use only these hosts. Repeatable.")] = None
    exclude: Annotated[Repeated, typer.Option(metavar="HOST", help="Avoid this host. Repeatable.")] = None
    priority: Annotated[int, typer.Option(metavar="P", help="In the queue, a higher one starts first.")] = 0
    retries: Annotated[int, typer.Option(metavar="R", help="Resume up to R times after a lost agent or node.")] = 0

    def settings(self, **more: object) -> "Settings":
        from orch.options import make_settings

        plain = {name: value for name, value in vars(self).items() if name not in ("size", "first", "last", "factor")}
        return make_settings(self._sizes(), **plain, **more)

    def _sizes(self) -> list[int]:
        listed, bound = [parse_size(size) for size in self.size or ()], self.last or self.first
        if self.factor is not None and not bound:
            raise UsageError("-f is the step of a sweep. Give its ends too, as in -b 1K -e 1G.")
        if not bound:
            return listed
        end = parse_size(bound)
        start = parse_size(self.first) if self.first else min(1024, end)
        return listed + size_sweep(start, end, 2 if self.factor is None else self.factor)
