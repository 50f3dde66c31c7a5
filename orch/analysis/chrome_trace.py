"""Writes traces as Chrome trace JSON, which Perfetto opens: a process for each rank, and a track for each block."""

import json
from collections.abc import Iterable, Iterator

import numpy as np

from orch.records import HostSpan
from orch.traces import Trace, is_sliced, track_name, tracks_of

_PIECE = 20_000  # events are written in pieces, so that memory does not grow with the file
_HOST_TRACK = 0


def chrome_trace(traces: Iterable[tuple[Trace, list[HostSpan]]], title: str) -> Iterator[bytes]:
    yield f'{{"displayTimeUnit":"ns","otherData":{json.dumps({"run": title})},"traceEvents":[\n'.encode()
    tracks: dict[tuple[int, int, int], int] = {}
    ranks: set[int] = set()
    origin, flows, sliced = None, 0, False
    for trace, host_spans in traces:
        spans = trace.spans
        if origin is None:
            origin = min([*(each.start_ns for each in host_spans), int(spans["start"].min(initial=2**62))])
        places, place_of_span = tracks_of(spans)
        numbers = [tracks.setdefault(place, len(tracks) + 1) for place in places.tolist()]
        track_of_span = np.array(numbers, np.int64)[place_of_span]
        sliced |= is_sliced(spans)
        ranks |= {*places["rank"].tolist(), *(each.rank or 0 for each in host_spans)}
        yield "".join(_host_event(each, origin) for each in host_spans).encode()
        for first in range(0, len(spans), _PIECE):
            piece = slice(first, first + _PIECE)
            yield "".join(_span_events(trace, piece, track_of_span[piece].tolist(), origin)).encode()
        for first in range(0, len(trace.links), _PIECE):
            links = trace.links[first : first + _PIECE]
            # An arrow is bound to the spans around its ends, so it ends just inside the wait.
            arrivals = np.maximum(spans["end"][links[:, 1]] - 1, spans["start"][links[:, 1]])
            for phase, ends, times in (("s", links[:, 0], spans["start"][links[:, 0]]), ("f", links[:, 1], arrivals)):
                rows = zip(
                    spans["rank"][ends].tolist(), track_of_span[ends].tolist(), (times - origin).tolist(), strict=True
                )
                yield "".join(
                    f'{{"ph":"{phase}","bp":"e","cat":"order","name":"ends the wait","id":{number},'
                    f'"pid":{rank},"tid":{track},"ts":{time / 1000:.3f}}},\n'
                    for number, (rank, track, time) in enumerate(rows, flows)
                ).encode()
            flows += len(links)
    names = [_label("process_name", rank, _HOST_TRACK, f"rank {rank}") for rank in sorted(ranks)]
    names += (_label("thread_name", rank, _HOST_TRACK, "host") for rank in sorted(ranks))
    names += (
        _label("thread_name", rank, track, track_name(block, part, sliced))
        for (rank, block, part), track in tracks.items()
    )
    yield (",\n".join(names) + "\n]}\n").encode()


def _label(kind: str, rank: int, track: int, name: str) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": rank, "tid": track, "args": {"name": name}})


def _host_event(span: HostSpan, origin: int) -> str:
    times = {"ts": (span.start_ns - origin) / 1000, "dur": (span.end_ns - span.start_ns) / 1000}
    event = {"ph": "X", "cat": "host", "name": span.name, "pid": span.rank or 0, "tid": _HOST_TRACK, **times}
    return json.dumps(event | {"args": {"correlation_id": span.correlation_id}}) + ",\n"


def _span_events(trace: Trace, piece: slice, tracks: list[int], origin: int) -> Iterator[str]:
    spans = trace.spans[piece]
    quoted = {name: json.dumps(name.decode(errors="replace")) for name in set(spans["name"].tolist())}
    for row, track in zip(spans.tolist(), tracks, strict=True):
        name, launch, rank, _, _, op, inner, turn, peer, peers, size, start, end, _, number = row
        details = (
            f'"op":{op},"launch":{launch},"size_bytes":{trace.size_bytes},"bytes":{size},"correlation_id":{number}'
        )
        if size and end > start:
            details += f',"GB/s":{size / (end - start):.4g}'
        if peers:
            details += f',"peer":{peer},"peers":{peers}'
        if inner >= 0:
            details += f',"inner_op":{inner},"round":{turn}'
        yield (
            f'{{"ph":"X","cat":"op","name":{quoted[name]},"pid":{rank},"tid":{track},'
            f'"ts":{(start - origin) / 1000:.3f},"dur":{(end - start) / 1000:.3f},"args":{{{details}}}}},\n'
        )
