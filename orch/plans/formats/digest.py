"""A plan's identity. Stored runs and tunings are found by it, so every released plan keeps its digest for ever.

It is the SHA-256 of the MessagePack encoding of the form below, which spells out what a plan means. Spelling and extra
keys in a file play no part, and nor does a field of the IR that is not named here. A new meaning gets a new key,
which must be left out for every plan that does not use it.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec

from orch.plans.ir import Barrier, Counter, Nop, Op, Operand, Pipeline, Plan, Transfer


def digest_of(plan: Plan) -> str:
    form = {
        "name": plan.name,
        "collective": plan.collective,
        "inplace": plan.inplace,
        "specs": [(spec.input, spec.output, spec.scratch, spec.semaphores) for spec in plan.specs],
        "blocks": [{"rank": block.rank, "ops": list(map(_op, block.ops))} for block in plan.blocks],
        "protocol": plan.protocol,
        "threads": plan.threads,
        "double_scratch": plan.double_scratch,
        "reuse_resources": plan.reuse_resources,
        "alignment": plan.alignment,
        "min_size": plan.min_size,
        "max_size": plan.max_size,
        "dialect": plan.dialect,
        # Always empty, but part of every released digest.
        "origin": "",
        "digest": "",
        "source": b"",
    }
    if plan.root:
        form["root"] = plan.root
    return hashlib.sha256(msgspec.msgpack.encode(form)).hexdigest()


def _op(op: Op) -> dict[str, Any]:
    site = op.site
    form: dict[str, Any] = {"site": (site.rank, site.block, site.op, site.inner), "name": op.name}
    if isinstance(op, Transfer):
        form["moves"] = [(_operands(move.sources), _operands(move.destinations), move.chunks) for move in op.moves]
        form["share"] = op.share.position, op.share.blocks
        form["reduction"] = op.reduction
        form["ports"] = _counters(op.ports)
        if op.add_order:
            form["add_order"] = op.add_order
    elif isinstance(op, Barrier):
        form |= {"number": op.number, "blocks": op.blocks}
    elif isinstance(op, Pipeline):
        form |= {"unit_bytes": op.unit_bytes, "chunks": op.chunks, "ops": list(map(_op, op.ops))}
    elif not isinstance(op, Nop):
        form["counters"] = _counters(op.counters)
    return form


def _operands(operands: Iterable[Operand]) -> list[tuple[int, str, int]]:
    return [(operand.rank, operand.buffer, operand.chunk) for operand in operands]


def _counters(counters: Iterable[Counter]) -> list[tuple[int, str, int, int]]:
    return [(counter.owner, counter.kind, counter.sender, counter.number) for counter in counters]
