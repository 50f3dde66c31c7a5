"""Submitting from Python."""

import os
from collections.abc import Iterable
from typing import Any

from orch.db.database import Database
from orch.orchestrator.cluster import Cluster
from orch.orchestrator.request import as_list, check_tags, make_settings, require_ranks
from orch.orchestrator.runner import Watcher, execute_run
from orch.plans.loader import PlanLike, as_plan
from orch.records import Run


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
