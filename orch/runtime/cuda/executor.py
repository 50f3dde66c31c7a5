"""The CUDA executor: a compiled program with its workspace, ready to launch on any buffers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime

from orch.errors import DeadlockError
from orch.kernels.table import arguments_layout, build_table
from orch.kernels.workspace import Region
from orch.plans.ir import Buffer
from orch.plans.layout import FLAG_PERIOD, UNIT, Layout
from orch.plans.lowering.program import Exchange
from orch.plans.wait_messages import describe_waits
from orch.runtime.cuda.compiled import CompiledProgram
from orch.runtime.cuda.launching import KernelLaunch
from orch.runtime.cuda.memory import HostWords, download, upload
from orch.runtime.cuda.nccl import Enqueue, Parcel
from orch.runtime.transport import barrier
from orch.tracing import events

Pointers = Mapping[tuple[int, Buffer], int]

# Starting early saves about a microsecond, and can cost a long launch more by crowding its blocks.
_EARLY_START_BYTES = 16 << 20


class Recording(NamedTuple):
    """Where a traced launch leaves its stamps."""

    address: int
    stamps_per_block: int
    around_exchanges: Sequence[Enqueue]  # stamp the start and the end of each


class CudaExecutor:
    """Creating and freeing it are collective. It serves every size up to its capacity."""

    def __init__(self, compiled: CompiledProgram, capacity: Layout, deadline_s: float) -> None:
        self.compiled, self._group, self._deadline_s = compiled, compiled.group, deadline_s
        self._map = compiled.workspace_map(capacity)
        stream = self._group.stream
        self._workspaces = self._group.allocate({rank: self._map.total_bytes[rank] for rank in compiled.ranks})
        for rank in compiled.ranks:
            upload(self._workspaces.addresses[rank], self._map.initial_counters(rank), stream)
        self._launch_counts = runtime.malloc(4 * (compiled.blocks + 1))
        self._aborted = self._launch_counts + 4 * compiled.blocks
        upload(self._launch_counts, np.zeros(compiled.blocks + 1, np.uint32), stream)
        self._faults = HostWords(compiled.blocks + 1)
        self._tables: dict[bool, int] = {}
        # No peer may signal before the counters are set.
        barrier(self._group.transport)

    def bind(self, layout: Layout, pointers: Pointers, recording: Recording | None = None) -> Enqueue:
        """Prepares launches on these buffers. The first call for even sizes, or for ragged ones, compiles."""
        compiled, program = self.compiled, self.compiled.program
        ragged = compiled.is_padded(layout) or any(address % UNIT for address in pointers.values())
        layout, granule_units = compiled.slicing(layout)
        kernel, function = compiled.kernel(ragged, traced=bool(recording))
        early = self._group.capability >= 90 and layout.part_bytes <= _EARLY_START_BYTES
        bases = [0, *(pointers[buffer] for buffer in kernel.user_buffers)]
        arguments = np.zeros(1, arguments_layout(len(bases)))
        for field, value in {
            "table": self._table(ragged),
            "launches": self._launch_counts,
            "aborted": self._aborted,
            "faults": self._faults.address,
            "stamps": recording.address if recording else 0,
            "stamps_per_block": recording.stamps_per_block if recording else 0,
            "units": layout.chunk_bytes // (UNIT * compiled.split),
            "part_bytes": layout.part_bytes,
            "padded_part_bytes": layout.padded_part_bytes,
            "granule_shift": granule_units.bit_length() - 1,
            "deadline": min(int(self._deadline_s * 1e9) >> 20, 2**31),
            "overlap": early and compiled.may_overlap,
            "bases": bases,
        }.items():
            arguments[field] = value
        steps: list[Enqueue] = []
        stamps = iter(recording.around_exchanges if recording else ())
        for stage in program.stages:
            if isinstance(stage, Exchange):
                parcels = self._parcels(stage, layout.chunk_bytes)
                with events.span("transfer", "exchange", size_bytes=sum(parcel.length for parcel in parcels)):
                    exchange = self._group.nccl().exchange(parcels)
                steps += [next(stamps), exchange, next(stamps)] if recording else [exchange]
            elif rows := len(program.blocks_on(compiled.agent, stage)):
                blocks, cooperative = rows * compiled.split, len(compiled.ranks) > 1
                steps.append(KernelLaunch(function, blocks, compiled.threads, arguments.copy(), cooperative, early))
                arguments["first_row"] += rows
        return in_turn(steps)

    def _parcels(self, exchange: Exchange, chunk_bytes: int) -> list[Parcel]:
        agent_of = self.compiled.program.topology.agent_of_rank
        return [
            Parcel(
                sent,
                agent_of[far.rank],
                self._workspaces.addresses[rank] + self._map.offsets[rank][Region.STAGING] + chunk * chunk_bytes,
                chunks * chunk_bytes,
            )
            for source, destination, chunks in exchange.messages
            for sent, (rank, _, chunk), far in ((True, source, destination), (False, destination, source))
            if agent_of[rank] == self.compiled.agent
        ]

    def _table(self, ragged: bool) -> int:
        if ragged not in self._tables:
            table = build_table(self.compiled.kernel(ragged)[0].formulas, self._map, self._workspaces.addresses)
            self._tables[ragged] = runtime.malloc(max(1, table.nbytes))
            with events.span("transfer", "table", size_bytes=table.nbytes):
                upload(self._tables[ragged], table, self._group.stream)
        return self._tables[ragged]

    def skip_launches(self, count: int) -> None:
        """Advances the packets' flag as `count` launches would."""
        counts = download(self._launch_counts, self.compiled.blocks, np.uint32, self._group.stream)
        upload(
            self._launch_counts, ((counts.astype(np.int64) + count) % FLAG_PERIOD).astype(np.uint32), self._group.stream
        )

    def raise_if_gave_up(self) -> None:
        """Reports a wait that has outlasted its deadline so far. Does not synchronise."""
        if not self._faults.words[0]:
            return
        records: list[Any] = self._faults.words[1:]
        # The wait that expired comes first. The others were stopped because of it.
        blocks = sorted((block for block, record in enumerate(records) if record), key=lambda b: -(records[b] & 1))
        rows = self.compiled.kernel(ragged=bool(self._faults.words[0] - 1))[0].rows
        slots = (rows[block // self.compiled.split][records[block] >> 1] for block in blocks)
        waits = list(dict.fromkeys(slot.wait for slot in slots if slot.wait))
        plan = self.compiled.program.plan
        raise DeadlockError(
            f"{plan.origin}: deadlock: after {self._deadline_s:.3g} s, {describe_waits(plan, waits)}. Make sure that "
            "each wait has a signal or packet that is sent first. If a peer is only slow, raise the timeout."
        )

    def free(self) -> None:
        self._workspaces.free()
        for address in (self._launch_counts, *self._tables.values()):
            runtime.free(address)
        self._faults.free()


def in_turn(steps: list[Enqueue]) -> Enqueue:
    def enqueue(stream: int) -> None:
        for step in steps:
            step(stream)

    return steps[0] if len(steps) == 1 else enqueue
