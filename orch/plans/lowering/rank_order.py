"""Puts a reduction that several ranks work out for themselves in one order, so that all get the same bits."""

from bisect import bisect_right
from collections import defaultdict

from msgspec.structs import replace

from orch.plans.ir import USER_BUFFERS, Buffer, Move, Operand, Plan, Transfer


class RankOrder:
    """Orders sources by the rank that their data came from. The formats cannot: they put a rank's own data first."""

    def __init__(self, plan: Plan) -> None:
        self._applies, self._ranks = plan.collective == "allreduce", plan.ranks
        stores: dict[tuple[int, Buffer], set[tuple[int, int]]] = defaultdict(set)
        for op in plan.transfers if self._applies else ():
            for sources, destinations, _ in op.moves:
                origin = sources[0].rank if len(sources) == 1 else op.site.rank
                for rank, buffer, chunk in destinations:
                    stores[rank, buffer].add((chunk, origin))
        self._stores = {place: sorted(each) for place, each in stores.items() if place[1] not in USER_BUFFERS}

    def __call__(self, op: Transfer) -> Transfer:
        if not self._applies or not any(map(self._is_repeated, op.moves)):
            return op
        moves = (
            move._replace(sources=tuple(sorted(move.sources, key=self._origin))) if self._is_repeated(move) else move
            for move in op.moves
        )
        return replace(op, moves=tuple(moves))

    def _is_repeated(self, move: Move) -> bool:
        """A result that goes to every rank keeps its order, which spreads the ranks' first reads over their peers."""
        return len(move.sources) > 1 and len({destination.rank for destination in move.destinations}) < self._ranks

    def _origin(self, source: Operand) -> int:
        stores = self._stores.get(source[:2], [])
        position = bisect_right(stores, (source.chunk, self._ranks))
        return stores[position - 1][1] if position else source.rank
