"""Says whose fault a failed run can be. A stored run has only its error's text to tell that by."""

import re
from enum import Enum

from orch.db.readings import Reading


class Cause(Enum):
    NODE = "it can be a node's or a link's"
    ELSEWHERE = "it lies with the request, the database, the queue or the log"
    UNKNOWN = "it blames nobody, but keeps the verdict from being healthy"


_ELSEWHERE = re.compile(
    "|".join(
        (
            # orch's own surroundings
            r"Cannot use the (database|kernel cache)|is damaged in the database|orch itself failed",
            r"The command that ran it was killed|Its runner stopped reporting|Its Ray Job|Ray (was restarted|refused)",
            r"The run (waited|found no) ",
            # what was asked for
            r"under the --min-busbw|--callback |--nsys |: deadlock: |NCCL (does not allow|rejected it)",
            r"it needs .* memory, and .* are free|out of memory|invalid (usage|argument)",
            # what the log shows, or the test's own floor on bandwidth
            r"Avg bus bandwidth|its bandwidth check failed|no row that can be read|cannot be read whole",
            r"rows are incomplete|bus bandwidths disagree",
        )
    ),
    re.IGNORECASE,
)
_OF_A_NODE = re.compile(
    "|".join(
        (
            r"agent \d+ on \S+ failed|left the cluster|The agents' set-up took|(CUDA|NCCL) failed on",
            r"The NVIDIA driver|has no NVIDIA GPU|is missing (on|there)",
            r"nccl-tests (failed|found wrong elements)|The test stopped after",
        )
    )
)
_OF_A_NODE_OR_THE_PLAN = re.compile(r"gave a wrong result|Nothing moved for")


def cause_of(reading: Reading) -> Cause:
    error = reading.error or ""
    if _ELSEWHERE.search(error):
        return Cause.ELSEWHERE
    if _OF_A_NODE_OR_THE_PLAN.search(error):
        return Cause.NODE if reading.is_proven else Cause.ELSEWHERE
    # A survey runs the same work in the same way everywhere, so whatever else goes wrong in a step is of its nodes.
    return Cause.NODE if reading.survey or _OF_A_NODE.search(error) else Cause.UNKNOWN
