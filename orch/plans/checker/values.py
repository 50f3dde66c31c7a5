"""Symbolic data: which bytes were reduced into a run of memory.

A term `(space, offset, ranks, tree)` says that byte b of the run holds byte b + offset of that space, as it was before
the launch. All the inputs form one space, laid end to end by rank, so gathered data is one term however long it is. In
that space, bit j of `ranks` adds the same byte of the input j ranks further on, and `tree` says in what order.
"""

from collections import Counter as Tally
from collections.abc import Sequence
from itertools import count

from orch.plans.checker.sum_trees import LEAF, SumTrees

Term = tuple[int, int, int, int]
Value = tuple[Term, ...]

INPUTS, UNTRACED = -1, -2
_MOST_TERMS = 16  # a right result has one
_untraced = count()


def shifted(value: Value, by: int) -> Value:
    """The same data, for a run that starts `by` bytes earlier."""
    if len(value) == 1:
        ((space, offset, ranks, tree),) = value
        return ((space, offset + by, ranks, tree),)
    return tuple((space, offset + by, ranks, tree) for space, offset, ranks, tree in value)


def reduced(values: Sequence[Value], input_bytes: int, counts_repeats: bool, trees: SumTrees | None) -> Value:
    """Repeats count in a sum, but not in a minimum or a maximum. With `trees`, the order of the values counts too."""
    terms: list[Term] = []
    for space, offset, ranks, _ in sorted([term for value in values for term in value]):
        for position, (other_space, other_offset, other_ranks, _) in enumerate(terms):
            apart, misfit = divmod(offset - other_offset, input_bytes)
            alike = space == other_space and not misfit and (space == INPUTS or not apart)
            if alike and not (counts_repeats and other_ranks & ranks << apart):
                terms[position] = space, other_offset, other_ranks | ranks << apart, LEAF
                break
        else:
            if space == UNTRACED or len(terms) == _MOST_TERMS:
                return ((UNTRACED, next(_untraced) << 80, 1, LEAF),)  # equal to no other value, wherever it is copied
            terms.append((space, offset, ranks, LEAF))
    if trees is None or len(terms) > 1:  # a sum of several terms never becomes a right result
        return tuple(terms)
    ((space, lowest, ranks, _),) = terms
    addends = [((offset - lowest) // input_bytes, tree) for ((_, offset, _, tree),) in values]
    return ((space, lowest, ranks, trees.sum_of(addends)),)


def tree_of(value: Value) -> int:
    """The value must be one term, as a right result is."""
    ((_, _, _, tree),) = value
    return tree


def hold_same_inputs(value: Value, single_term: Value) -> bool:
    """Whether two values are equal but for the order of their sums."""
    return len(value) == 1 and value[0][:3] == single_term[0][:3]


def origins(value: Value, byte: int, input_bytes: int) -> Tally[tuple[int, int, int]]:
    """How often one byte holds each (space, rank, byte). For inputs, the byte counts from the rank's own input."""
    found: Tally[tuple[int, int, int]] = Tally()
    for space, offset, ranks, _ in value:
        rank, within = divmod(byte + offset, input_bytes) if space == INPUTS else (space >> 2, byte + offset)
        found.update((space, rank + j, within) for j in range(ranks.bit_length()) if ranks >> j & 1)
    return found
