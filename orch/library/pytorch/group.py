"""The ProcessGroup that `init_process_group("orch")` makes."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orch.library.pytorch.calls import METHODS, Method
from orch.library.pytorch.fallback import (
    batch_in_one_group,
    has_gaps,
    on_contiguous_copies,
    own_backends,
    register_backends,
)
from orch.library.pytorch.routing import Route, taken
from orch.library.pytorch.runner import Runner

NAME = "orch"
_ONLY_COUNTED = ("send", "recv", "recv_anysource", "allgather_coalesced", "gather_single")


class OrchGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        # A call on this group itself would come back to these methods, so the fall-back is a twin.
        self._store, self._fallback = store, dist.ProcessGroup(store, rank, size)
        backends = own_backends(store, rank, size, timeout)
        for group in (self, self._fallback):
            register_backends(group, backends)
        self.runner = Runner(self._fallback, store, timeout)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._store

    def barrier(self, opts: Any = None, **keywords: Any) -> Any:
        self.runner.raise_if_failed()
        if self.runner.comm:
            taken[Route("barrier", True, "the group has a GPU")] += 1
            return self.runner.barrier()
        taken[Route("barrier", False, "no call has run on orch, so the group has no GPU")] += 1
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return self._fallback._get_backend(torch.device("cpu")).barrier(opts or dist.BarrierOptions())

    def shutdown(self) -> None:
        try:
            if self.runner.comm:
                self.runner.comm.close()
        finally:
            self._fallback.shutdown()

    def abort(self) -> None:
        if self.runner.comm:
            self.runner.comm.abandon()
        self._fallback.abort()


def _offering(name: str, method: Method) -> Callable[..., Any]:
    other_form, given_splits = (
        Route(method.collective, False, why) for why in ("it is a short form of the method", "its splits are given")
    )

    def offer(group: OrchGroup, *arguments: Any, **keywords: Any) -> Any:
        runner, opts = group.runner, keywords.get("opts", arguments[-1] if arguments else None)
        has_options = hasattr(opts, "timeout")
        is_usual = arguments and keywords.keys() <= {"opts"} and isinstance(arguments[0], list) == method.takes_lists
        if not (is_usual and (has_options or isinstance(opts, list | torch.Tensor))):
            routes = [other_form]
        else:
            calls = method.read(*arguments, **keywords)
            routes = [runner.route(call) for call in calls] or [given_splits]
        for route in routes:
            if not route.on_orch:
                taken[route] += 1
                runner.raise_if_failed()
                fallback = getattr(group._fallback, name)
                if has_gaps(arguments):
                    return on_contiguous_copies(fallback, arguments, keywords)
                return fallback(*arguments, **keywords)
        taken[routes[0]] += 1
        return runner.run(calls, getattr(opts, "asyncOp", True))

    return offer


def _counting(name: str) -> Callable[..., Any]:
    route = Route(name, False, "orch has no such collective")

    def count(group: OrchGroup, *arguments: Any, **keywords: Any) -> Any:
        taken[route] += 1
        return getattr(group._fallback, name)(*arguments, **keywords)

    return count


def register() -> None:
    methods = {name: _offering(name, method) for name, method in METHODS.items()}
    for name, function in (methods | {name: _counting(name) for name in _ONLY_COUNTED}).items():
        if hasattr(dist.ProcessGroup, name):
            setattr(OrchGroup, name, function)
    dist.Backend.register_backend(NAME, OrchGroup, devices=["cpu", "cuda"])
    batch_in_one_group(OrchGroup)
