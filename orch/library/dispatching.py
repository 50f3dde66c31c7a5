"""Chooses a plan for `Communicator.allreduce` and its siblings.

The choice depends only on the policy, the type and the `Situation`, so all ranks agree.
"""

import functools
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from orch.settings import as_list
from orch.tuning.choosing import Policy
from orch.tuning.results import Tuning, load_tuning

_logger = logging.getLogger(__name__)
_warn_once = functools.cache(_logger.warning)

TuningLike = Tuning | str | os.PathLike[str]


UNTUNED = Policy()
_policy = ContextVar("policy", default=UNTUNED)
current = _policy.get


@contextmanager
def dispatch(pattern: str | None = None, tuning: TuningLike | Iterable[TuningLike] | None = None) -> Iterator[None]:
    """Within it, `Communicator.allreduce` and its siblings choose among the candidates that match `pattern`.

    `tuning` is a saved tuning file, a `Tuning`, or several. What is not given is kept from an enclosing `dispatch`.
    """
    outer, inner = current(), policy_for(pattern, tuning)
    token = _policy.set(Policy(pattern or outer.pattern, outer.tunings if tuning is None else inner.tunings))
    try:
        yield
    finally:
        _policy.reset(token)


def policy_for(pattern: str | None, tuning: TuningLike | Iterable[TuningLike] | None) -> Policy:
    tunings = tuple(each if isinstance(each, Tuning) else load_tuning(each) for each in as_list(tuning))
    if any(each.backend == "cpu" for each in tunings):
        _logger.warning("A tuning from the CPU back end says nothing about a GPU, so it is ignored.")
        tunings = tuple(each for each in tunings if each.backend != "cpu")
    for message in (message for each in tunings for message in each.outdated):
        _warn_once(message)
    return Policy(pattern, tunings)
