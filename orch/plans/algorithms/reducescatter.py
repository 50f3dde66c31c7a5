"""Reduce-scatter, out of place. The input is left as it was."""

from orch.plans.algorithms.builder import Lane, input_of, packets_of, scratch_of


def direct(lane: Lane) -> None:
    """Each rank sums its part straight from its peers' inputs."""
    lane.handshake(lane.peers, relaxed=True)
    lane.reduce([input_of(rank, lane.rank) for rank in (lane.rank, *lane.peers)], [lane.output()])
    lane.handshake(lane.peers, relaxed=True)


def packet(lane: Lane) -> None:
    """Each rank sends every part to its owner as packets."""
    lane.put((lane.input(peer), packets_of(peer, lane.rank)) for peer in lane.peers)
    lane.reduce([lane.input(lane.rank), *map(lane.packets, lane.peers)], [lane.output()])


def ring(lane: Lane) -> None:
    """Each part's sum grows as it travels round the ring to its owner."""
    steps = lane.ranks - 1
    for step in range(steps):
        chunk = (lane.rank - 2 - step) % lane.ranks
        so_far = scratch_of(lane.previous, step - 1) if step else input_of(lane.previous, chunk)
        lane.signal([lane.next], relaxed=step == 0)
        lane.wait([lane.previous], relaxed=step == 0)
        lane.reduce([lane.input(chunk), so_far], [lane.output() if step == steps - 1 else lane.scratch(step)])
    lane.signal([lane.previous], relaxed=True)
    lane.wait([lane.next], relaxed=True)
