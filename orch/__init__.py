"""Check, run and remember GPU collective schedule plans.

The names exported here are the public API, and everything else is private. They load on first use, so
that reading a plan imports neither Ray nor CuPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from orch.analysis.comparison import compare as compare
    from orch.communicator.communicator import Communicator as Communicator
    from orch.communicator.communicator import unique_id as unique_id
    from orch.communicator.execution import execute as execute
    from orch.db.history import runs as runs
    from orch.dispatch.context import dispatch as dispatch
    from orch.dispatch.results import Tuning as Tuning
    from orch.errors import OrchError as OrchError
    from orch.loading.naming import check as check
    from orch.loading.naming import load as load
    from orch.orchestrator.api import cancel as cancel
    from orch.orchestrator.api import submit as submit
    from orch.orchestrator.api import tune as tune
    from orch.orchestrator.api import wait as wait
    from orch.plans.algorithms import new_plan as new_plan
    from orch.plans.builder.authoring import Builder as Builder
    from orch.plans.ir import Plan as Plan
    from orch.records import Finding as Finding
    from orch.records import Report as Report
    from orch.records import Result as Result
    from orch.records import Run as Run
    from orch.records import Trial as Trial
    from orch.tracing.events import Event as Event
    from orch.tracing.events import subscribe as subscribe
    from orch.tracing.nvtx import annotate as annotate

_MODULES = {
    "Builder": "plans.builder.authoring",
    "Communicator": "communicator.communicator",
    "Event": "tracing.events",
    "Finding": "records",
    "OrchError": "errors",
    "Plan": "plans.ir",
    "Report": "records",
    "Result": "records",
    "Run": "records",
    "Trial": "records",
    "Tuning": "dispatch.results",
    "annotate": "tracing.nvtx",
    "cancel": "orchestrator.api",
    "check": "loading.naming",
    "compare": "analysis.comparison",
    "dispatch": "dispatch.context",
    "execute": "communicator.execution",
    "load": "loading.naming",
    "new_plan": "plans.algorithms",
    "runs": "db.history",
    "submit": "orchestrator.api",
    "subscribe": "tracing.events",
    "tune": "orchestrator.api",
    "unique_id": "communicator.communicator",
    "wait": "orchestrator.api",
}
__all__ = list(_MODULES)

# A package's first import binds its name here. Doing that now leaves the name `dispatch` to the function for good.
import_module("orch.dispatch")
del globals()["dispatch"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'orch' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"orch.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]
