"""Lines up spans from different clocks by what must be true: no wait ends before its signal starts."""

import numpy as np
from numpy.typing import NDArray

from orch.tracing.spans import Spans


def align(
    spans: Spans, links: NDArray[np.int64], clock_of_span: NDArray[np.int64], errors_ns: NDArray[np.int64]
) -> int:
    """Shifts each clock's spans, by at most its error, to the middle of what the links allow.

    Returns the most that any clock can still be off from the first.
    """
    # slack[a, b] is how much further clock b may be moved forward than clock a.
    slack = np.add.outer(errors_ns, errors_ns)
    np.fill_diagonal(slack, 0)
    measured = int(slack.max(initial=0))
    senders, receivers = links.T
    gaps = np.where(
        clock_of_span[senders] == clock_of_span[receivers], 0, spans["end"][receivers] - spans["start"][senders]
    )
    np.minimum.at(slack, (clock_of_span[receivers], clock_of_span[senders]), gaps)
    for via in range(len(slack)):
        slack = np.minimum(slack, slack[:, via, None] + slack[via])
        if (slack.diagonal() < 0).any():  # the links contradict each other, as a coarse clock can make them
            return measured
    latest, earliest = slack[0], -slack[:, 0]
    for edge in ("start", "end"):
        spans[edge] += ((latest + earliest) // 2)[clock_of_span]
    return int((latest - earliest + 1).max() // 2)
