"""Every op, and what it takes. Readers, the writer, the schema and the reference all follow these tables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from orch.plans.ir import Buffer, Move, Nop, Operand, Post, SimpleOp


class Role(NamedTuple):
    reach: str  # local, remote or group
    packed: bool = False


class Operands(NamedTuple):
    """The leading roles, each needed once, and the role of any further operands."""

    leading: tuple[Role, ...]
    further: Role | None = None

    def role(self, position: int) -> Role | None:
        return self.leading[position] if position < len(self.leading) else self.further


class Form(NamedTuple):
    effect: str
    sources: Operands
    destinations: Operands
    channel_types: tuple[str, ...] = ()
    paired: bool = False  # source j goes to destination j; otherwise the sources' sum goes to all

    @property
    def sums_a_list(self) -> bool:
        """Whether it adds up several entries of `src_buff`, whose order can then be stated."""
        return not self.paired and self.sources.further is not None


_LOCAL, _REMOTE, _GROUP = Role("local"), Role("remote"), Role("group")
_LOCAL_PACKETS, _REMOTE_PACKETS = Role("local", True), Role("remote", True)
_MEMORY, _PORT, _EITHER, _SWITCH = ("memory",), ("port",), ("memory", "port"), ("switch",)


def _one(role: Role) -> Operands:
    return Operands((role,))


def _many(role: Role) -> Operands:
    return Operands((role,), role)


def _local_then(role: Role) -> Operands:
    return Operands((_LOCAL,), role)


FORMS = {
    "copy": Form("Copies within the rank.", _one(_LOCAL), _one(_LOCAL)),
    "put": Form("Stores each source in its peer's destination.", _many(_LOCAL), _many(_REMOTE), _EITHER, paired=True),
    "pws": Form("A `put` through ports, then a signal on each.", _many(_LOCAL), _many(_REMOTE), _PORT, paired=True),
    "pwsf": Form("A `pws`, then a `flush` of its ports.", _many(_LOCAL), _many(_REMOTE), _PORT, paired=True),
    "get": Form("Loads each peer's source into its destination.", _many(_REMOTE), _many(_LOCAL), _MEMORY, paired=True),
    "re": Form("Reduces local chunks.", _many(_LOCAL), _one(_LOCAL)),
    "res": Form(
        "Reduces local chunks, and also stores the result on peers.", _many(_LOCAL), _local_then(_REMOTE), _MEMORY
    ),
    "rre": Form("Reduces a local chunk with peers' chunks.", _local_then(_REMOTE), _one(_LOCAL), _MEMORY),
    "rres": Form("An `rre` that also stores the result on peers.", _local_then(_REMOTE), _local_then(_REMOTE), _MEMORY),
    "cpkt": Form("Packs a chunk into local packets.", _one(_LOCAL), _one(_LOCAL_PACKETS)),
    "upkt": Form("Waits for packets, and unpacks them.", _one(_LOCAL_PACKETS), _one(_LOCAL)),
    "ppkt": Form(
        "Sends each source as packets. A port sends local packets as they are.",
        _many(_LOCAL),
        _many(_REMOTE_PACKETS),
        _EITHER,
        paired=True,
    ),
    "rppkt": Form("Waits for packets, and sends them on.", _one(_LOCAL_PACKETS), _many(_REMOTE_PACKETS), _EITHER),
    "repkt": Form("Waits for packets, and reduces them with a local chunk.", _local_then(_LOCAL_PACKETS), _one(_LOCAL)),
    "respkt": Form(
        "A `repkt` that also sends the result as packets.",
        _local_then(_LOCAL_PACKETS),
        _local_then(_REMOTE_PACKETS),
        _MEMORY,
    ),
    "recpkt": Form(
        "A `repkt` that also keeps the result as local packets.",
        _local_then(_LOCAL_PACKETS),
        Operands((_LOCAL, _LOCAL_PACKETS)),
    ),
    "recspkt": Form(
        "A `recpkt` that also sends the result as packets.",
        _local_then(_LOCAL_PACKETS),
        Operands((_LOCAL, _LOCAL_PACKETS), _REMOTE_PACKETS),
        _MEMORY,
    ),
    "glres": Form(
        "Reduces a chunk over a group, and stores the result on all of it.", _one(_GROUP), _one(_GROUP), _SWITCH
    ),
    "gstore": Form("Stores a local chunk on every rank of a group.", _one(_LOCAL), _one(_GROUP), _SWITCH),
    "gstorepkt": Form(
        "Waits for packets, and stores them on every rank of a group.",
        _one(_LOCAL_PACKETS),
        _one(Role("group", True)),
        _SWITCH,
    ),
    "glre": Form("Reduces a chunk over a group into a local chunk.", _one(_GROUP), _one(_LOCAL), _SWITCH),
}


class Control(NamedTuple):
    effect: str
    keys: tuple[str, ...] = ()
    channel_types: tuple[str, ...] = ()


_CHANNELS = ("channel_ids", "channel_type")
CONTROLS = {
    "nop": Control("The block's threads wait for each other."),
    "barrier": Control("That many blocks of the rank wait for each other.", ("barrier_id", "num_threadblocks")),
    "signal": Control("Tells each channel's peer that the block's earlier ops are done.", _CHANNELS, _EITHER),
    "wait": Control("The n-th on a channel returns once the peer has signalled n times.", _CHANNELS, _EITHER),
    "rlxsignal": Control("A `signal` that publishes no data.", _CHANNELS, _EITHER),
    "rlxwait": Control("A `wait` that acquires no data.", _CHANNELS, _EITHER),
    "flush": Control("Returns once the ports' earlier requests are done: their data has arrived.", _CHANNELS, _PORT),
    "sem_release": Control("Adds one to each of these semaphores of the rank.", ("semaphore_ids",)),
    "sem_acquire": Control("Takes one from each semaphore, once it can.", ("semaphore_ids",)),
    "pipeline": Control("Repeats its ops, each round on the next `unit_size` bytes.", ("iter_context", "ops")),
}
PACKET_OPS = frozenset(name for name in FORMS if name.endswith("pkt"))
REACH_KEYS = {"local": "type", "remote": "buffer_id", "group": "switch_channel_id"}  # by which v2 names an operand
BUFFER_LETTERS = {"i": Buffer.INPUT, "o": Buffer.OUTPUT, "s": Buffer.SCRATCH}


def form_of(name: str, through_port: bool) -> Form:
    if name == "ppkt" and through_port:
        return FORMS[name]._replace(sources=_many(_LOCAL_PACKETS))
    return FORMS[name]


def summed(sources: Sequence[Operand], destinations: Sequence[Operand], chunks: int) -> Move:
    """Packet sources are added first, in order, which fixes how floating-point sums round."""
    ordered = sorted(sources, key=lambda source: source.buffer is not Buffer.PACKETS)
    return Move(tuple(ordered), tuple(destinations), chunks)


def positions_as_listed(move: Move) -> list[int]:
    """Returns the positions of a move's sources in the order of a file, which has a plain source before packets."""
    return sorted(range(len(move.sources)), key=lambda position: move.sources[position].buffer is Buffer.PACKETS)


def with_nops(ops: Iterable[SimpleOp], *, more_follow: bool = False) -> tuple[SimpleOp, ...]:
    """MSCCL++ needs a barrier of the block's threads after every op but a signal."""
    spaced = [each for op in ops for each in ([op] if isinstance(op, Post) else [op, Nop(op.site, "nop")])]
    return tuple(spaced[:-1] if spaced and isinstance(spaced[-1], Nop) and not more_follow else spaced)
