"""Allgather, in place."""

from orch.plans.algorithms.builder import Lane, output_of, packets_of


def direct(lane: Lane) -> None:
    """Each rank stores its part straight into its peers' outputs."""
    lane.handshake(lane.peers, relaxed=True)
    lane.put((lane.output(lane.rank), output_of(peer, lane.rank)) for peer in lane.peers)
    lane.handshake(lane.peers)


def packet(lane: Lane) -> None:
    """Each rank sends its part to all as packets."""
    lane.put((lane.output(lane.rank), packets_of(peer, lane.rank)) for peer in lane.peers)
    unpack_from_peers(lane)


def ring(lane: Lane) -> None:
    """Each part travels round the ring."""
    lane.signal([lane.previous], relaxed=True)
    lane.wait([lane.next], relaxed=True)
    for step in range(lane.ranks - 1):
        chunk = (lane.rank - step) % lane.ranks
        lane.put([(lane.output(chunk), output_of(lane.next, chunk))])
        lane.signal([lane.next])
        lane.wait([lane.previous])


def unpack_from_peers(lane: Lane) -> None:
    """The lower ranks' packets and the higher ranks' are unpacked side by side, beside the sending."""
    for first, last in ((0, lane.rank), (lane.rank + 1, lane.ranks)):
        lane.new_block()
        lane.copy(lane.packets(first), lane.output(first), chunks=last - first)
