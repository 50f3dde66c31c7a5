"""The operands that each data op takes. Readers, the builder and the writer all follow this table."""

from collections.abc import Sequence
from typing import NamedTuple

from orch.plans.ir import Buffer, Move, Operand


class Role(NamedTuple):
    reach: str  # local, remote or group
    packed: bool = False


class Operands(NamedTuple):
    """The leading roles, each needed once, and the role of any further operands."""

    leading: tuple[Role, ...]
    further: Role | None = None

    def role(self, position: int) -> Role | None:
        return self.leading[position] if position < len(self.leading) else self.further

    def admits(self, roles: Sequence[Role]) -> bool:
        return len(roles) >= len(self.leading) and all(self.role(j) == role for j, role in enumerate(roles))


class Form(NamedTuple):
    sources: Operands
    destinations: Operands
    channel_types: tuple[str, ...] = ()
    paired: bool = False  # source j goes to destination j; otherwise the sources' sum goes to all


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
    "copy": Form(_one(_LOCAL), _one(_LOCAL)),
    "put": Form(_many(_LOCAL), _many(_REMOTE), _EITHER, paired=True),
    "pws": Form(_many(_LOCAL), _many(_REMOTE), _PORT, paired=True),
    "pwsf": Form(_many(_LOCAL), _many(_REMOTE), _PORT, paired=True),
    "get": Form(_many(_REMOTE), _many(_LOCAL), _MEMORY, paired=True),
    "re": Form(_many(_LOCAL), _one(_LOCAL)),
    "res": Form(_many(_LOCAL), _local_then(_REMOTE), _MEMORY),
    "rre": Form(_local_then(_REMOTE), _one(_LOCAL), _MEMORY),
    "rres": Form(_local_then(_REMOTE), _local_then(_REMOTE), _MEMORY),
    "cpkt": Form(_one(_LOCAL), _one(_LOCAL_PACKETS)),
    "upkt": Form(_one(_LOCAL_PACKETS), _one(_LOCAL)),
    "ppkt": Form(_many(_LOCAL), _many(_REMOTE_PACKETS), _EITHER, paired=True),
    "rppkt": Form(_one(_LOCAL_PACKETS), _many(_REMOTE_PACKETS), _EITHER),
    "repkt": Form(_local_then(_LOCAL_PACKETS), _one(_LOCAL)),
    "respkt": Form(_local_then(_LOCAL_PACKETS), _local_then(_REMOTE_PACKETS), _MEMORY),
    "recpkt": Form(_local_then(_LOCAL_PACKETS), Operands((_LOCAL, _LOCAL_PACKETS))),
    "recspkt": Form(_local_then(_LOCAL_PACKETS), Operands((_LOCAL, _LOCAL_PACKETS), _REMOTE_PACKETS), _MEMORY),
    "glres": Form(_one(_GROUP), _one(_GROUP), _SWITCH),
    "gstore": Form(_one(_LOCAL), _one(_GROUP), _SWITCH),
    "gstorepkt": Form(_one(_LOCAL_PACKETS), _one(Role("group", True)), _SWITCH),
    "glre": Form(_one(_GROUP), _one(_LOCAL), _SWITCH),
}
PACKET_OPS = frozenset(name for name in FORMS if name.endswith("pkt"))
BUFFER_LETTERS = {"i": Buffer.INPUT, "o": Buffer.OUTPUT, "s": Buffer.SCRATCH}


def form_of(name: str, through_port: bool) -> Form:
    if name == "ppkt" and through_port:
        return FORMS[name]._replace(sources=_many(_LOCAL_PACKETS))
    return FORMS[name]


def summed(sources: Sequence[Operand], destinations: Sequence[Operand], chunks: int) -> Move:
    """Packet sources are added first, in order, which fixes how floating-point sums round."""
    ordered = sorted(sources, key=lambda source: source.buffer is not Buffer.PACKETS)
    return Move(tuple(ordered), tuple(destinations), chunks)
