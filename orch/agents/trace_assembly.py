"""Joins the agents' traces of one launch: links each wait to what ended it, and puts all on one time axis."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orch.agents.stamp_reading import AgentTrace, Packets
from orch.plans.ir import Counter, Plan, simple_ops
from orch.tracing.clocks import align
from orch.tracing.spans import Spans, Trace

_DRIFT_NS = 50_000  # allowed for, between the launch and the readings of the clocks


def assemble(plan: Plan, size: int, parts: Sequence[AgentTrace], offsets: Sequence[tuple[int, int]]) -> Trace:
    """`offsets` has what to add to each agent's clock, and its error."""
    spans = np.concatenate([part.spans for part in parts])
    agent_of_span = np.repeat(np.arange(len(parts)), [len(part.spans) for part in parts])
    for edge in ("start", "end"):
        spans[edge] += np.array([offset for offset, _ in offsets])[agent_of_span]
    posts: dict[Hashable, list[int]] = defaultdict(list)
    takes: dict[Hashable, list[int]] = defaultdict(list)
    stored: dict[Hashable, list[Packets]] = defaultdict(list)
    read: dict[Hashable, list[Packets]] = defaultdict(list)
    for part, first in zip(parts, accumulate((len(part.spans) for part in parts), initial=0), strict=False):
        for noted, merged in ((part.posts, posts), (part.takes, takes)):
            for counter, span in noted:
                merged[counter].append(first + span)
        for noted_packets, merged_packets in ((part.stored_packets, stored), (part.read_packets, read)):
            for chunk, packets in noted_packets:
                merged_packets[chunk].append(packets._replace(span=first + packets.span))
    pairs = {*_counter_links(plan, spans, posts, takes), *_packet_links(spans, stored, read)}
    links = np.array(sorted(pair for pair in pairs if pair[0] != pair[1]), np.int64).reshape(-1, 2)
    errors = [error + part.clock_error_ns + _DRIFT_NS for part, (_, error) in zip(parts, offsets, strict=True)]
    clock_error = align(spans, links, agent_of_span, np.array(errors))

    # A GPU does not say how long a packet op polled. It waited at most until its last sender had finished.
    fed = spans["start"].copy()
    np.maximum.at(fed, links[:, 1], spans["end"][links[:, 0]])
    spans["waited"] = np.where(spans["waited"] < 0, np.minimum(fed, spans["end"]) - spans["start"], spans["waited"])
    dropped = sum(part.dropped for part in parts)
    return Trace(size, spans, links, clock_error, dropped, parts[0].concurrent, _sources(plan, spans))


def _sources(plan: Plan, spans: Spans) -> NDArray[np.object_] | None:
    if not plan.has_source_lines:
        return None
    sites = (op.site for block in plan.blocks for op in simple_ops(block.ops))
    lines = {(rank, block, op, -1 if inner is None else inner): source for rank, block, op, inner, source in sites}
    return np.array([lines.get(place, "") for place in spans[["rank", "block", "op", "inner"]].tolist()], object)


def _counter_links(
    plan: Plan, spans: Spans, posts: dict[Any, list[int]], takes: dict[Any, list[int]]
) -> Iterator[tuple[int, int]]:
    """One rank sends on a counter and one waits on it, so each side is sorted by a single clock."""
    starts, ends = spans["start"].tolist(), spans["end"].tolist()
    for key, senders in posts.items():
        senders.sort(key=starts.__getitem__)
        counter = key[0]
        if isinstance(counter, Counter) and counter.kind == "barrier":
            for at in range(0, len(senders) - counter.sender + 1, counter.sender):
                *early, last = senders[at : at + counter.sender]
                yield from ((last, member) for member in early if starts[last] <= ends[member])
        else:
            credit = plan.initial_count(counter) if counter else 0
            yield from zip(senders, sorted(takes.get(key, ()), key=ends.__getitem__)[credit:], strict=False)


def _packet_links(
    spans: Spans, stored: dict[Hashable, list[Packets]], read: dict[Hashable, list[Packets]]
) -> Iterator[tuple[int, int]]:
    for chunk, readers in read.items():
        # Of packets that are stored twice, the first store is the one that a reader can be sure of.
        latest_first = sorted(stored.get(chunk, ()), key=lambda packets: -spans["start"][packets.span])
        first_stores = {(packets.first, packets.last): packets for packets in latest_first}
        for reader in readers:
            for writer in first_stores.values():
                if max(reader.first, writer.first) < min(reader.last, writer.last):
                    yield writer.span, reader.span
