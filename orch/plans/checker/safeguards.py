"""What the checker tells lowering to add."""

from msgspec import Struct
from msgspec.structs import astuple


class Safeguards(Struct, frozen=True):
    """What orch adds so that a plan is safe. The defaults are for a plan that was not checked."""

    entry_barrier: bool = True
    exit_barrier: bool = True
    resize_barrier: bool = True  # an entry barrier, needed only if the size varies between launches
    fenced_ops: frozenset[str] = frozenset({"rlxsignal", "recpkt", "recspkt"})
    moves_padding: bool = True  # a user buffer holds data from another place in a part, so its padding must exist
    unproven: bool = True  # so none of the plan's own barriers and fences may be dropped
    sums_may_race: bool = True  # timing decides between two sums of the same inputs, so no order of them need be kept

    def __or__(self, other: "Safeguards") -> "Safeguards":
        return Safeguards(*(mine | theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


NONE_NEEDED = Safeguards(
    entry_barrier=False,
    exit_barrier=False,
    resize_barrier=False,
    fenced_ops=frozenset(),
    moves_padding=False,
    unproven=False,
    sums_may_race=False,
)
