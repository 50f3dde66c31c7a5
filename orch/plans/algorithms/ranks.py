"""The ranks that a built-in is written for."""

from typing import Any, NamedTuple

from orch.plans.builder.authoring import BufferOfRanks, Builder

_MOST_LANES = 8
_LANES_IN_ALL = 128  # so that a plan's ranks can share one GPU


class Ranks(NamedTuple):
    collective: str
    gpus: int
    nodes: int
    root: int
    inplace: bool

    @property
    def ranks(self) -> range:
        return range(self.gpus)

    def peers(self, rank: int) -> list[int]:
        """From the next rank on, so that no rank is a hot spot."""
        return [(rank + step) % self.gpus for step in range(1, self.gpus)]

    def order_of_adding(self, rank: int, via: str) -> list[int]:
        """Lists the ranks as MSCCL++ adds their data: a rank's own before peers' chunks, or after their packets."""
        return [*self.peers(rank), rank] if via == "packet" else [rank, *self.peers(rank)]

    @property
    def per_node(self) -> int:
        return self.gpus // self.nodes

    def neighbours(self, rank: int) -> list[int]:
        """The ranks of its node, from itself on."""
        return [rank - rank % self.per_node + (rank + step) % self.per_node for step in range(self.per_node)]

    def counterparts(self, rank: int) -> list[int]:
        """Those with its position on the other nodes, from the next node on."""
        return [(rank + step * self.per_node) % self.gpus for step in range(1, self.nodes)]

    def builder(self, **options: Any) -> Builder:
        lanes = max(1, min(_MOST_LANES, _LANES_IN_ALL // self.gpus))
        return Builder(self.collective, self.gpus, inplace=self.inplace, root=self.root, lanes=lanes, **options)

    def result(self, b: Builder) -> BufferOfRanks:
        """Where input and output are equally long, a plan in place names only its input."""
        return b.input if self.inplace else b.output
