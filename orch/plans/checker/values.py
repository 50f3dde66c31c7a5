"""Symbolic data: which bytes were reduced into a run of memory.

A term `(space, offset, ranks)` says that byte b of the run holds byte b + offset of that space, as it was before the
launch. All the inputs form one space, laid end to end by rank, so gathered data is one term however long it is. In that
space, bit j of `ranks` adds the same byte of the input j ranks further on.
"""

from collections import Counter as Tally
from collections.abc import Iterable
from itertools import count

Term = tuple[int, int, int]
Value = tuple[Term, ...]

INPUTS, UNTRACED = -1, -2
_MOST_TERMS = 16  # a right result has one
_untraced = count()


def shifted(value: Value, by: int) -> Value:
    """The same data, for a run that starts `by` bytes earlier."""
    if len(value) == 1:
        ((space, offset, ranks),) = value
        return ((space, offset + by, ranks),)
    return tuple((space, offset + by, ranks) for space, offset, ranks in value)


def reduced(values: Iterable[Value], input_bytes: int, counts_repeats: bool) -> Value:
    """Repeats count in a sum, but not in a minimum or a maximum."""
    terms: list[Term] = []
    for space, offset, ranks in sorted([term for value in values for term in value]):
        for position, (other_space, other_offset, other_ranks) in enumerate(terms):
            apart, misfit = divmod(offset - other_offset, input_bytes)
            alike = space == other_space and not misfit and (space == INPUTS or not apart)
            if alike and not (counts_repeats and other_ranks & ranks << apart):
                terms[position] = space, other_offset, other_ranks | ranks << apart
                break
        else:
            if space == UNTRACED or len(terms) == _MOST_TERMS:
                return ((UNTRACED, next(_untraced) << 80, 1),)  # equal to no other value, wherever it is copied
            terms.append((space, offset, ranks))
    return tuple(terms)


def origins(value: Value, byte: int, input_bytes: int) -> Tally[tuple[int, int, int]]:
    """How often one byte holds each (space, rank, byte). For inputs, the byte counts from the rank's own input."""
    found: Tally[tuple[int, int, int]] = Tally()
    for space, offset, ranks in value:
        rank, within = divmod(byte + offset, input_bytes) if space == INPUTS else (space >> 2, byte + offset)
        found.update((space, rank + j, within) for j in range(ranks.bit_length()) if ranks >> j & 1)
    return found
