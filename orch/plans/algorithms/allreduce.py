"""Allreduce, in place."""

from orch.plans.algorithms.builder import Lane, input_of, packets_of, scratch_of


def direct(lane: Lane) -> None:
    """Each rank sums one chunk straight from its peers' inputs, and stores it back to all."""
    owned = [input_of(rank, lane.rank) for rank in (lane.rank, *lane.peers)]
    lane.handshake(lane.peers, relaxed=True)
    lane.reduce(owned, owned)
    lane.handshake(lane.peers)


def oneshot(lane: Lane) -> None:
    """Every rank sends its whole input to all as packets. Ranks may round a sum differently."""
    lane.put((lane.input(), packets_of(peer, lane.rank)) for peer in lane.peers)
    lane.reduce([lane.input(), *map(lane.packets, lane.peers)], [lane.input()])


def twoshot(lane: Lane) -> None:
    """A reduce-scatter of packets, then an allgather of packets."""
    rank, ranks = lane.rank, lane.ranks
    lane.put((lane.input(peer), packets_of(peer, rank)) for peer in lane.peers)
    lane.reduce(
        [lane.input(rank), *map(lane.packets, lane.peers)],
        [lane.input(rank), *(packets_of(peer, ranks + rank) for peer in lane.peers)],
    )
    lane.copy(lane.packets(ranks), lane.input(0), chunks=rank)
    lane.copy(lane.packets(ranks + rank + 1), lane.input(rank + 1), chunks=ranks - rank - 1)


def ring(lane: Lane) -> None:
    """Partial sums travel once round the ring, and finished chunks once more."""
    steps = lane.ranks - 1
    for step in range(steps):
        chunk = (lane.previous - step) % lane.ranks
        lane.signal([lane.next], relaxed=step == 0)
        lane.wait([lane.previous], relaxed=step == 0)
        finished = [input_of(lane.next, chunk)] if step == steps - 1 else []
        lane.reduce([lane.input(chunk), input_of(lane.previous, chunk)], [lane.input(chunk), *finished])
    lane.signal([lane.next], link=1)

    # A second block keeps eight ranks within MSCCL++'s 64 ops a block.
    lane.new_block()
    lane.wait([lane.previous], link=1)
    for step in range(steps - 1):
        chunk = (lane.rank - step) % lane.ranks
        lane.put([(lane.input(chunk), input_of(lane.next, chunk))])
        lane.signal([lane.next], link=2)
        lane.wait([lane.previous], link=2)


def hierarchical(lane: Lane) -> None:
    """A reduce-scatter in each node, one exchange between nodes, and an allgather in each node."""
    per_node = lane.ranks // lane.nodes
    node, chunk = divmod(lane.rank, per_node)
    neighbours = [peer for peer in lane.peers if peer // per_node == node]
    counterparts = [peer for peer in lane.peers if peer % per_node == chunk]
    owned = [input_of(rank, chunk) for rank in (lane.rank, *neighbours)]

    lane.signal(counterparts, kind="port")
    lane.handshake(neighbours, relaxed=True)
    if neighbours:
        lane.reduce(owned, [lane.input(chunk)])
    lane.wait(counterparts, kind="port")
    lane.put_through_ports((lane.input(chunk), scratch_of(peer, node)) for peer in counterparts)
    lane.wait(counterparts, kind="port")
    # Every node adds in the same order, so all get the same bits.
    lane.reduce([lane.input(chunk) if other == node else lane.scratch(other) for other in range(lane.nodes)], owned)
    lane.handshake(neighbours)
