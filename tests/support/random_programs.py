"""Random copies and sums for the builder, and their result when run line by line in NumPy."""

from random import Random
from typing import NamedTuple

import numpy as np

import orch

SCRATCH_CHUNKS = 3


class Call(NamedTuple):
    sources: list  # each a buffer's name, a rank and a first chunk
    destinations: list
    chunks: int
    options: dict


class RandomProgram:
    """It reads only what has been stored. With `then_right`, it keeps its inputs and ends with a plain allgather."""

    def __init__(self, seed, then_right=False, calls=12):
        self.random = random = Random(seed)
        self.ranks, self.per_part = random.randint(2, 5), random.randint(1, 3)
        self.collective = "allgather" if then_right else random.choice(["allreduce", "allgather", "reducescatter"])
        self.inplace = not then_right and random.random() < 0.5
        self.lengths = {
            "input": self.per_part * (self.ranks if self.collective == "reducescatter" else 1),
            "output": self.per_part * (self.ranks if self.collective == "allgather" else 1),
            "scratch": SCRATCH_CHUNKS,
        }
        self.options = {"lanes": random.choice([1, 1, 2, 3]), "pipeline": random.choice([None, None, None, 32])}
        ways = ["memory", "port"] if self.options["pipeline"] else ["memory", "port", "packet"]
        self.ways = random.choice([ways, *([way] for way in ways)])
        self.blocks = random.choice([1, 1, 3])
        self.stored = {self.cell("input", rank, c) for rank in range(self.ranks) for c in range(self.lengths["input"])}
        self.calls = [self.draw(["output", "scratch"] if then_right else list(self.lengths)) for _ in range(calls)]
        if then_right:
            for rank in range(self.ranks):
                everywhere = [("output", peer, rank * self.per_part) for peer in range(self.ranks)]
                self.calls.append(Call([("input", rank, 0)], everywhere, self.per_part, {"via": self.ways[0]}))

    def cell(self, buffer, rank, chunk):
        if not self.inplace or buffer == "scratch":
            return buffer, rank, chunk
        holder = "output" if self.collective == "allgather" else "input"
        return holder, rank, chunk + (rank * self.per_part if self.lengths[buffer] < self.lengths[holder] else 0)

    def cells(self, place, chunks):
        return [self.cell(*place[:2], place[2] + offset) for offset in range(chunks)]

    def draw(self, writable):
        random = self.random
        chunks = random.randint(1, self.per_part)
        places = [
            (buffer, rank, first)
            for buffer, length in self.lengths.items()
            for rank in range(self.ranks)
            for first in range(length - chunks + 1)
        ]
        readable = [place for place in places if self.stored.issuperset(self.cells(place, chunks))]
        sources = random.choices(readable, k=random.choice([1, 1, 1, 2, 2, 3, 4]))
        destinations = random.choices(
            [place for place in places if place[0] in writable], k=random.choice([1, 1, 2, 3])
        )
        self.stored.update(cell for place in destinations for cell in self.cells(place, chunks))
        by = random.choice([None, random.randrange(self.ranks)])
        options = {"by": by, "via": random.choice(self.ways), "block": random.randrange(self.blocks)}
        return Call(sources, destinations, chunks, options)

    def plan(self):
        b = orch.Builder(self.collective, self.ranks, chunks=self.per_part, inplace=self.inplace, **self.options)
        for sources, destinations, chunks, options in self.calls:
            addends, to = (
                [getattr(b, buffer)[rank, first : first + chunks] for buffer, rank, first in side]
                for side in (sources, destinations)
            )
            if len(addends) == 1:
                b.copy(addends[0], to, **options)
            else:
                b.reduce(addends, to, **options)
        return b.plan()

    def in_order(self, inputs):
        """Every cell that ends up stored. `inputs` has a row for each chunk of each rank."""
        memory = {self.cell("input", r, c): row for r, rows in enumerate(inputs) for c, row in enumerate(rows)}
        for sources, destinations, chunks, _ in self.calls:
            total = sum(np.array([memory[cell] for cell in self.cells(place, chunks)]) for place in sources)
            for place in destinations:
                memory |= zip(self.cells(place, chunks), total, strict=True)
        return memory
