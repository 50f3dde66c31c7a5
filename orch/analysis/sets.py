"""Compares all the runs of one tag with their like under another, as one gate."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct

from orch.analysis.comparison import Comparison, compare_runs, parse_tolerance
from orch.analysis.differences import series_of
from orch.db.database import Database
from orch.db.filters import Filters
from orch.db.history import select_runs
from orch.db.location import Location
from orch.errors import OrchError, UsageError
from orch.records import UNFINISHED, Run


class Untimed(Struct, frozen=True):
    """Two like runs with no timed size in common."""

    base: int
    run: int
    state: str  # the run's


class TagComparison(Struct, frozen=True, kw_only=True):
    base_tag: str
    tag: str
    tolerance: float
    slower: bool
    failed: list[int]  # the tag's runs that did not succeed
    pairs: list[Comparison]
    untimed: list[Untimed]
    only_in_base: list[int]
    only_in_tag: list[int]


def compare_tags(base_tag: str, tag: str, *, tolerance: str | float = "5%", db: Location = None) -> TagComparison:
    """The intervals of all the pairs hold together, so that more runs raise no more false alarms."""
    allowed, database = parse_tolerance(tolerance), Database(db)
    bases, runs = _tagged(database, base_tag), _tagged(database, tag)
    partners = _partners(bases, runs)
    if not partners:
        raise UsageError(
            f"No run of {tag!r} has a like one in {base_tag!r}, with the same plan, hosts and settings. "
            "'orch compare BASE RUN' compares any two."
        )
    pairs, untimed = [], []
    for base, run in partners:
        try:
            pairs.append(compare_runs(database, base, run, allowed, among=len(partners)))
        except OrchError:
            untimed.append(Untimed(base.id, run.id, run.state))
    return TagComparison(
        base_tag=base_tag,
        tag=tag,
        tolerance=allowed,
        slower=any(pair.slower for pair in pairs),
        failed=sorted(run.id for run in runs if run.state != "succeeded"),
        pairs=pairs,
        untimed=untimed,
        only_in_base=sorted({run.id for run in bases} - {base.id for base, _ in partners}),
        only_in_tag=sorted({run.id for run in runs} - {run.id for _, run in partners}),
    )


def _tagged(database: Database, tag: str) -> list[Run]:
    if not (found := list(select_runs(database, Filters(tag=tag), None))):
        raise UsageError(f"No run has the tag {tag!r}. 'orch runs' lists runs and their tags.")
    for run in (run for run in found if run.state in UNFINISHED):
        raise UsageError(f"Run {run.id} is still {run.state}. 'orch wait {run.id}' waits for it.")
    return [run for run in found if run.traits.has_times]


def _partners(bases: Sequence[Run], runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """The newest with the newest. A run that died early may not know its data type, and needs less in common."""
    keys: tuple[tuple[Callable[[Run], Hashable], bool], ...] = (
        (lambda run: (series_of(run), run.plan_digest, run.settings.sizes), False),
        (series_of, False),
        (lambda run: (run.plan, run.ranks, tuple(run.hosts)), True),
    )
    partner_of: dict[int, tuple[Run, Run]] = {}
    for key, only_if_untimed in keys:
        taken, free = {base.id for base, _ in partner_of.values()}, defaultdict(list)
        for base in (base for base in reversed(bases) if base.id not in taken):
            free[key(base)].append(base)
        for run in (run for run in runs if run.id not in partner_of):
            if (like := free[key(run)]) and not (only_if_untimed and run.results and like[-1].results):
                partner_of[run.id] = like.pop(), run
    return [partner_of[run_id] for run_id in sorted(partner_of)]
