"""Collectives over equal nodes. Only counterparts, the GPUs with one position on their nodes, use the network."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder
from orch.plans.builder.statements import Chunks


def allreduce(on: Ranks) -> Builder:
    """A reduce-scatter in each node, an allreduce among counterparts, and an allgather in each node."""
    if on.nodes <= 2:  # between two nodes, one exchange sends no more than two
        return allreduce_in_one_hop(on)
    b = on.builder(chunks=on.gpus)
    result = on.result(b)

    def chunk_of(rank: int) -> int:
        """Those of counterparts lie side by side."""
        return rank % on.per_node * on.nodes + rank // on.per_node

    node_sums = result if on.per_node > 1 else b.input
    for rank in on.ranks:
        first = rank % on.per_node * on.nodes
        if on.per_node > 1:
            chunks = slice(first, first + on.nodes)
            b.reduce([b.input[each, chunks] for each in on.neighbours(rank)], result[rank, chunks])
        for peer in on.counterparts(rank):
            b.copy(node_sums[rank, chunk_of(peer)], _landing(on, b, rank, peer), via="port")
    for rank in on.ranks:
        own = chunk_of(rank)
        b.reduce([node_sums[rank, own], *_landed(on, b, rank)], result[rank, own])
        b.copy(result[rank, own], [result[peer, own] for peer in on.counterparts(rank)], via="port")
    for rank in on.ranks:
        chunks = slice(rank % on.per_node * on.nodes, (rank % on.per_node + 1) * on.nodes)
        b.copy(result[rank, chunks], [result[each, chunks] for each in on.neighbours(rank)])
    return b


def allreduce_in_one_hop(on: Ranks) -> Builder:
    """Each GPU sends its share of its node's sum to every counterpart, so that one exchange is enough."""
    b = on.builder(chunks=on.per_node)
    result = on.result(b)
    for rank in on.ranks:
        node, chunk = divmod(rank, on.per_node)
        b.reduce([b.input[each, chunk] for each in on.neighbours(rank)], result[rank, chunk])
        b.copy(result[rank, chunk], [b.scratch[peer, node] for peer in on.counterparts(rank)], via="port")
    for rank in on.ranks:
        node, chunk = divmod(rank, on.per_node)
        # Every node adds in the same order, so all get the same bits.
        sums = [result[rank, chunk] if each == node else b.scratch[rank, each] for each in range(on.nodes)]
        b.reduce(sums, [result[each, chunk] for each in on.neighbours(rank)])
    return b


def allgather(on: Ranks) -> Builder:
    """Each part goes to its owner's counterparts, and each of them stores it in its node's outputs."""
    b = on.builder()
    for rank in on.ranks:
        part = b.output[rank, rank] if on.inplace else b.input[rank]
        b.copy(part, [b.output[peer, rank] for peer in on.counterparts(rank)], via="port")
        b.copy(part, [b.output[each, rank] for each in on.neighbours(rank)])
    for rank in on.ranks:
        for peer in on.counterparts(rank):
            b.copy(b.output[rank, peer], [b.output[each, peer] for each in on.neighbours(rank)])
    return b


def reducescatter(on: Ranks) -> Builder:
    """Each GPU sums its node's share of every counterpart's part, and sends it there."""
    b = on.builder()

    def node_sum(rank: int, owner: int) -> Chunks:
        if on.per_node == 1:
            return b.input[rank, owner]
        total = b.scratch[rank, on.nodes - 1 + owner // on.per_node]
        b.reduce([b.input[each, owner] for each in on.neighbours(rank)], total)
        return total

    own_sums = [node_sum(rank, rank) for rank in on.ranks]
    for rank in on.ranks:
        for peer in on.counterparts(rank):
            b.copy(node_sum(rank, peer), _landing(on, b, rank, peer), via="port")
    for rank in on.ranks:
        b.reduce([own_sums[rank], *_landed(on, b, rank)], b.output[rank])
    return b


def alltoall(on: Ranks) -> Builder:
    """Each GPU collects all that its node has for a counterpart, and sends that as one message."""
    b = on.builder()
    result = on.result(b)

    def parts_from(rank: int) -> slice:
        first = rank - rank % on.per_node
        return slice(first, first + on.per_node)

    for rank in on.ranks:
        for receiver in (rank, *on.counterparts(rank)):
            collected = result if receiver == rank and not on.inplace else b.scratch
            for each in on.neighbours(rank):
                place = parts_from(receiver).start + each % on.per_node
                b.copy(b.input[each, receiver], collected[rank, place])
    for rank in on.ranks:
        for peer in on.counterparts(rank):
            b.copy(b.scratch[rank, parts_from(peer)], result[peer, parts_from(rank)], via="port")
        if on.inplace:
            b.copy(b.scratch[rank, parts_from(rank)], result[rank, parts_from(rank)])
    return b


def broadcast(on: Ranks) -> Builder:
    """The root's node sends each byte once, through all its GPUs. The other nodes hand their shares to each other."""
    shares = max(1, on.nodes - 1)
    b = on.builder(chunks=on.per_node * shares)
    result = on.result(b)

    def chunks_of(rank: int) -> slice:
        return slice(rank % on.per_node * shares, (rank % on.per_node + 1) * shares)

    for sender in on.neighbours(on.root):
        chunks, receivers = chunks_of(sender), on.counterparts(sender)
        b.copy(b.input[on.root, chunks], result[sender, chunks])
        for chunk, receiver in enumerate(receivers, chunks.start):
            b.copy(result[sender, chunk], result[receiver, chunk], via="port")
        for chunk, receiver in enumerate(receivers, chunks.start):
            b.copy(result[receiver, chunk], [result[each, chunk] for each in receivers], via="port")
    for rank in on.ranks:
        holders = [each for each in on.neighbours(rank) if each != on.root]
        b.copy(result[rank, chunks_of(rank)], [result[each, chunks_of(rank)] for each in holders])
    b.copy(b.input[on.root], result[on.root])
    return b


def _landing(on: Ranks, b: Builder, sender: int, receiver: int) -> Chunks:
    return b.scratch[receiver, (sender - receiver) % on.gpus // on.per_node - 1]


def _landed(on: Ranks, b: Builder, rank: int) -> list[Chunks]:
    return [_landing(on, b, peer, rank) for peer in on.counterparts(rank)]
