"""How much work one launch may take to check. Past any of these, the verdict is `unknown`."""

MAX_STEPS = 2_500_000
MAX_ACCESSES = 4_000_000
MAX_CLOCK_BYTES = 1 << 30  # held at once
MAX_COMPARISONS = 20_000_000


class OverBudgetError(Exception):
    """The plan is too large to analyse. The argument says in what."""
