"""Every pair of some things, in the fewest rounds of pairs that share nothing."""

from collections.abc import Iterator


def rounds_of_pairs(count: int) -> Iterator[list[tuple[int, int]]]:
    """The circle method: the last seat stays, and the others turn. With an odd count, that seat is empty."""
    turning = count - 1 + count % 2
    for turn in range(turning if count > 1 else 0):
        facing = [((turn + step) % turning, (turn - step) % turning) for step in range(1, (turning + 1) // 2)]
        yield sorted((min(pair), max(pair)) for pair in [*facing, (turn, turning)] if max(pair) < count)
