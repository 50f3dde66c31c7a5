"""How likely it is that trouble which has nothing to do with a node would gather on it all the same."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np


def _log_choices(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)


def bad_among_drawn(drawn: int, bad: int, total: int) -> list[float]:
    """Returns the chance of each number of bad ones among some that are drawn from all: the hypergeometric law."""
    return [
        math.exp(_log_choices(bad, k) + _log_choices(total - bad, drawn - k) - _log_choices(total, drawn))
        if drawn - k <= total - bad
        else 0
        for k in range(min(drawn, bad) + 1)
    ]


def at_least(count: int, laws: Iterable[Sequence[float]]) -> float:
    """Returns the chance that independent counts, each with its own law, add up to this many or more."""
    return float(reduce(np.convolve, laws, np.ones(1))[count:].sum())


def at_most(count: int, tried: int, rate: float) -> float:
    """Returns the chance of no more than this many bad ones, if each is bad at a rate between 0 and 1."""
    return sum(
        math.exp(_log_choices(tried, k) + k * math.log(rate) + (tried - k) * math.log1p(-rate))
        for k in range(count + 1)
    )
