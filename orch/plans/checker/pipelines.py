"""How pipelines depend on each other, and after how many rounds they only repeat themselves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import pairwise, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from orch.plans.checker.counters import Use, Uses, uses_of
from orch.plans.collectives import storage
from orch.plans.ir import Block, Counter, Move, Nop, Op, Pipeline, Plan, Site, Transfer


class Group(NamedTuple):
    """Pipelines that signal each other from inside their rounds."""

    pipelines: list[Pipeline]
    slack: int  # how many rounds its credits, and its signals and waits outside pipelines, can hide
    credited: dict[Counter, int]  # the counters whose slack is only credit, with their posts ahead of the pipeline
    credit: int  # their part of the slack
    in_step: bool  # whether all take the same rounds, and each round keeps to bytes of its own


def without_idle_pipelines(plan: Plan) -> Plan:
    """Rounds that signal nobody, and keep to their own bytes, come to the same as their ops run once."""

    def opened(op: Op) -> tuple[Op, ...]:
        if isinstance(op, Pipeline):
            silent = all(type(each) is Nop or (type(each) is Transfer and not each.signals) for each in op.ops)
            return op.ops if silent and _keep_to_rounds(plan, [op]) else (op,)
        return (op,)

    if not plan.pipelines:
        return plan
    blocks = (Block(block.rank, tuple(each for op in block.ops for each in opened(op))) for block in plan.blocks)
    return replace(plan, blocks=tuple(blocks))


def groups_of(plan: Plan) -> list[Group]:
    leaders = {pipeline.site: pipeline.site for pipeline in plan.pipelines}

    def leader(site: Site) -> Site:
        while leaders[site] != site:
            leaders[site] = leaders[leaders[site]]
            site = leaders[site]
        return site

    slack: dict[Site, int] = defaultdict(int)
    credited: dict[Site, dict[Counter, tuple[int, int]]] = defaultdict(dict)
    for counter, uses in uses_of(plan).items():
        if sites := [use.pipeline.site for use in (*uses.posts, *uses.takes) if use.pipeline]:
            for site in sites:
                leaders[leader(site)] = leader(sites[0])
            own, ahead = _slack(uses, plan.initial_count(counter), counter.kind == "barrier")
            slack[sites[0]] += own
            if ahead is not None:
                credited[sites[0]][counter] = ahead, own
    # A block's pipelines follow each other, so what one of them holds back delays the next.
    for one, other in pairwise(plan.pipelines):
        if one.site[:2] == other.site[:2] and (one.unit_bytes, one.chunks) == (other.unit_bytes, other.chunks):
            leaders[leader(other.site)] = leader(one.site)
    members = defaultdict(list)
    for pipeline in plan.pipelines:
        members[leader(pipeline.site)].append(pipeline)
    return [
        Group(
            pipelines,
            sum(slack[each.site] for each in pipelines),
            {counter: ahead for each in pipelines for counter, (ahead, _) in credited[each.site].items()},
            sum(own for each in pipelines for _, own in credited[each.site].values()),
            len({(each.unit_bytes, each.chunks) for each in pipelines}) == 1 and _keep_to_rounds(plan, pipelines),
        )
        for pipelines in members.values()
    ]


def _rhythm(uses: Iterable[Use]) -> list[int]:
    """One block's uses of a counter: before its first pipeline, in each round of that, after it, and so on."""
    counts, current = [0], None
    for use in uses:
        if use.pipeline is not current:
            counts += [0] * (bool(current) + bool(use.pipeline))
            current = use.pipeline
        counts[-1] += 1
    return counts + [0] * bool(current)


def _slack(uses: Uses, credit: int, is_barrier: bool) -> tuple[int, int | None]:
    """The most rounds by which a take and the post that answers it can lie apart.

    Also the posts ahead of the pipeline, if it is one block's plain credit to another.
    """
    if not (uses.takes or is_barrier):
        return 0, None
    by_block: list[dict[int, list[Use]]] = [defaultdict(list), defaultdict(list)]
    for blocks, side in zip(by_block, uses, strict=True):
        for use in side:
            blocks[use.block].append(use)
    posts, takes = ([_rhythm(own) for own in blocks.values()] for blocks in by_block)
    if is_barrier and all(rhythm == posts[0] for rhythm in posts):
        return 0, None
    sent, awaited = ([sum(column) for column in zip_longest(*side, fillvalue=0)] for side in (posts, takes))
    if sent[1::2] != awaited[1::2]:
        return credit + len(uses.posts) + len(uses.takes), None
    ahead, most = credit, credit
    for more, fewer in zip(sent[::2], awaited[::2], strict=True):
        ahead += more - fewer
        most = max(most, abs(ahead))
    is_credit = len(posts) == len(takes) == 1 and len(sent) == 3 and credit + sent[0] > awaited[0]
    return most, sent[0] if is_credit else None


def moves_in(pipelines: Iterable[Pipeline]) -> Iterator[tuple[Pipeline, Transfer, Move]]:
    for pipeline in pipelines:
        yield from ((pipeline, op, move) for op in pipeline.ops if isinstance(op, Transfer) for move in op.moves)


def _keep_to_rounds(plan: Plan, pipelines: list[Pipeline]) -> bool:
    """Whether the rounds cover every operand, and bytes belong to the same round in every op that uses them."""
    spans = set()
    for pipeline, op, move in moves_in(pipelines):
        position, blocks = op.share
        if move.has_packets or move.chunks > pipeline.chunks * blocks:
            return False
        first, last = (
            Fraction(move.chunks * edge, blocks) if blocks > 1 else move.chunks * edge
            for edge in (position, position + 1)
        )
        for rank, buffer, chunk in (storage(plan, operand) for operand in move.operands):
            spans.add((rank, buffer, chunk + first, chunk + last))
    return all(one[:2] != other[:2] or one[3] <= other[2] for one, other in pairwise(sorted(spans)))
