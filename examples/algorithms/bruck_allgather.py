"""Allgather in log n rounds, for any number of ranks. Each round doubles the run of parts that a rank holds."""

import orch


def bruck_allgather(gpus, lanes=1, via="memory"):
    b = orch.Builder("allgather", gpus, lanes=lanes, via=via)
    for rank in range(gpus):
        b.copy(b.input[rank], b.scratch[rank, 0])

    # Scratch chunk k of a rank gets the part of the rank k further on.
    held = 1
    while held < gpus:
        count = min(held, gpus - held)
        for rank in range(gpus):
            b.copy(b.scratch[rank, 0:count], b.scratch[rank - held, held : held + count])
        held += count

    for rank in range(gpus):
        b.copy(b.scratch[rank, 0 : gpus - rank], b.output[rank, rank:gpus])
        b.copy(b.scratch[rank, gpus - rank : gpus], b.output[rank, 0:rank])
    return b
