"""What the environment asks of the back end. Ranks that differed in it would make different choices, and hang."""

import hashlib
import os
from typing import Any, NamedTuple

import torch

from orch.environment import is_switched_on
from orch.errors import OrchError, ResourceError, UsageError
from orch.library import dispatching
from orch.library.communicator import this_node
from orch.runtime.installation import require_cupy
from orch.tuning.choosing import Policy


class Preferences(NamedTuple):
    policy: Policy
    always: bool
    spans_nodes: bool
    can_run: bool  # whether every rank has what orch's kernels need


def agreed_preferences(host_group: Any) -> Preferences:
    """Collective."""
    always, failure, policy = is_switched_on("ORCH_TORCH_ALWAYS"), None, dispatching.UNTUNED
    try:
        policy = dispatching.policy_for(None, list(filter(None, os.environ.get("ORCH_TUNING", "").split(os.pathsep))))
    except OrchError as error:
        failure = UsageError(f"ORCH_TUNING: {error}")
    tuned = [(each.collective, each.ranks, each.trials) for each in policy.tunings]
    own = torch.tensor([_number((tuned, bool(failure))), always, _number(this_node()), _can_run()])
    rows = [torch.empty_like(own) for _ in range(host_group.size())]
    host_group.allgather([rows], [own]).wait()
    tunings, always_flags, nodes, able = torch.stack(rows).T.tolist()
    if failure:
        raise failure
    for name, values in (("ORCH_TUNING", tunings), ("ORCH_TORCH_ALWAYS", always_flags)):
        if odd := [rank for rank, value in enumerate(values) if value != values[0]]:
            raise UsageError(f"{name} differs between rank 0 and rank {odd[0]}. Give every rank the same, or none.")
    return Preferences(policy, always, len(set(nodes)) > 1, all(able))


def _number(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


def _can_run() -> bool:
    try:
        require_cupy()
    except ResourceError:
        return False
    return True
