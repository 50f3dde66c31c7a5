"""Chooses a plan for `Communicator.allreduce` and its siblings.

The choice depends only on the policy, the group's shape, the size and the type, so all ranks agree.
"""

import functools
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from orch.plans.algorithms import algorithms_for, new_plan, single_rank_plan
from orch.plans.ir import Plan
from orch.settings import Geometry, as_list, make_geometry
from orch.tuning.candidates import Space, candidate, candidates, matches
from orch.tuning.results import Tuning, best_trial, load_tuning

_logger = logging.getLogger(__name__)
_warn_once = functools.cache(_logger.warning)
_PACKETS_UP_TO = 128 << 10  # packets save two handshakes, and double the bytes
_SPLIT_FROM = 1 << 20
_LARGE_SPLIT = 4
_built_in = functools.cache(new_plan)

TuningLike = Tuning | str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Policy:
    pattern: str | None = None
    tunings: tuple[Tuning, ...] = ()

    def choose(
        self, collective: str, islands: tuple[int, ...], size: int, dtype: str, root: int = 0
    ) -> tuple[Plan, Geometry]:
        """`islands` has each rank's island."""
        for tuning in self.tunings:
            if (tuning.collective, tuning.ranks) == (collective, len(islands)):
                allowed = (each for each in tuning.trials if matches(each.candidate, self.pattern))
                allowed = (each for each in allowed if not each.time_us or _serves(tuning.plan(each.plan_digest), root))
                if trial := best_trial(allowed, size, dtype):
                    _logger.info("%s of %d bytes: %s, as tuned", collective, size, trial.candidate)
                    return tuning.plan(trial.plan_digest), make_geometry(trial.threads, trial.split, trial.packet)
        if len(islands) == 1:
            return single_rank_plan(collective), Geometry()
        name, plan, geometry = self._untuned(collective, islands, size, root)
        _logger.info("%s of %d bytes: %s, with no tuning that fits", collective, size, name)
        return plan, geometry

    def _untuned(self, collective: str, islands: tuple[int, ...], size: int, root: int) -> tuple[str, Plan, Geometry]:
        ranks, nodes = len(islands), len(set(islands))
        in_equal_runs = ranks % nodes == 0 and list(islands) == [rank * nodes // ranks for rank in range(ranks)]
        two_level = nodes > 1 and in_equal_runs
        preferred = ["hierarchical"] if two_level else []
        if size <= _PACKETS_UP_TO:
            # With more than two ranks, oneshot would let them round a sum differently.
            preferred += ["oneshot" if ranks == 2 else "twoshot", "packet"]
        available = algorithms_for(collective)
        order = [name for name in dict.fromkeys([*preferred, "direct", "twoshot", *available]) if name in available]
        geometry = Geometry(1024, _LARGE_SPLIT if size >= _SPLIT_FROM else 1)
        plans = {}
        for name in order:
            plans[name] = _built_in(collective, ranks, name, nodes if two_level else None, root=root)
            if matches((chosen := candidate(name, plans[name], geometry)).name, self.pattern):
                return chosen
        return candidates(plans, Space(pattern=self.pattern), 1)[0]


def _serves(plan: Plan, root: int) -> bool:
    """Only a plan that sums can take any reduction."""
    return plan.root == root and plan.reduction == "sum"


UNTUNED = Policy()
_policy = ContextVar("policy", default=UNTUNED)
current = _policy.get


@contextmanager
def dispatch(pattern: str | None = None, tuning: TuningLike | Iterable[TuningLike] | None = None) -> Iterator[None]:
    """Within it, `Communicator.allreduce` and its siblings choose among the candidates that match `pattern`.

    `tuning` is a saved tuning file, a `Tuning`, or several. What is not given is kept from an enclosing `dispatch`.
    """
    tunings = tuple(each if isinstance(each, Tuning) else load_tuning(each) for each in as_list(tuning))
    if any(each.backend == "cpu" for each in tunings):
        _logger.warning("A tuning from the CPU back end says nothing about a GPU, so it is ignored.")
        tunings = tuple(each for each in tunings if each.backend != "cpu")
    for message in (message for each in tunings for message in each.outdated):
        _warn_once(message)
    outer = current()
    token = _policy.set(Policy(pattern or outer.pattern, outer.tunings if tuning is None else tunings))
    try:
        yield
    finally:
        _policy.reset(token)
