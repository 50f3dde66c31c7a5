"""Submitting and tuning from Python."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from orch.db.database import Database
from orch.errors import UsageError
from orch.options import as_list, check_tags, make_settings
from orch.orchestrator.cluster import Cluster
from orch.orchestrator.request import require_ranks
from orch.orchestrator.runner import Watcher, execute_run
from orch.orchestrator.searches import make_searches, make_space, resolve_target
from orch.orchestrator.tuner import Tuner
from orch.plans.loader import PlanLike, as_plan
from orch.plans.tuning import Tuning
from orch.records import Run

_logger = logging.getLogger(__name__)


def submit(
    plan: PlanLike,
    *,
    gpus: int | None = None,
    sizes: Iterable[int | str] | int | str | None = None,
    tags: Iterable[str] | str = (),
    address: str | None = None,
    db: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Run:
    """Runs a plan, stores the run, and returns it. A run that fails is returned too: see its `state`.

    `options` are the flags of `orch submit`, such as `dtype="float32"` or `share=True`.
    """
    plan = as_plan(plan)
    require_ranks(plan, gpus)
    settings, tags = make_settings(sizes, **options), as_list(tags)
    check_tags(tags)
    with Cluster(address) as cluster:
        return execute_run(plan, settings, tags, Database(db), cluster, Watcher())


def tune(
    target: PlanLike | Iterable[PlanLike],
    *,
    gpus: int | None = None,
    sizes: Iterable[int | str] | int | str | None = None,
    threads: Iterable[int] | int = (),
    split: Iterable[int] | int = (),
    packet: Iterable[str] | str = (),
    pattern: str | None = None,
    budget: float | None = None,
    fresh: bool = False,
    address: str | None = None,
    db: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Tuning:
    """Searches for the fastest candidate at each size, and stores the trials.

    `target` is a collective's name, a plan, or several of these with one collective and rank count.
    `options` are the data type and placement flags of `orch tune`.
    """
    targets = [resolve_target(each, gpus) for each in as_list(target)]
    space = make_space(threads, split, packet, pattern)
    searches = make_searches(targets, gpus, make_settings(sizes, **options), space, budget, fresh)
    if len(searches) != 1:
        raise UsageError("Give plans of one collective and rank count, since only those can be ranked together.")
    with Cluster(address) as cluster:
        return Tuner(searches[0], Database(db), cluster).run(lambda trial: _logger.info("%s", trial))
