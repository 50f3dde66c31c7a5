"""The CUDA executor: a compiled program with its workspace, ready to launch on any buffers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from orch.errors import DeadlockError
from orch.kernels.geometry import Fit, Slicing
from orch.kernels.table import arguments_layout, build_table, resolve
from orch.kernels.workspace import COUNTER_BYTES, REGION_OF, Region
from orch.plans.collectives import held_buffers
from orch.plans.ir import Buffer
from orch.plans.layout import FLAG_PERIOD, UNIT, Layout
from orch.plans.lowering.program import Exchange
from orch.plans.wait_messages import describe_waits
from orch.runtime.cuda.compiled import CompiledProgram
from orch.runtime.cuda.launching import KernelLaunch, device_copy, in_turn
from orch.runtime.cuda.memory import HostWords, download, upload
from orch.runtime.cuda.nccl import Enqueue, Parcel
from orch.runtime.transport import barrier
from orch.tracing import events

Pointers = Mapping[tuple[int, Buffer], int]

# Starting early saves about a microsecond, and can cost a long launch more by crowding its blocks.
_EARLY_START_BYTES = 16 << 20
_WARPS = 32  # in the largest block. Each counts its own launches.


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
        self._own_memory: list[int] = []
        self._launch_counts = self._uploaded(np.zeros(compiled.blocks * _WARPS + 1, np.uint32))
        self._aborted = self._launch_counts + 4 * compiled.blocks * _WARPS
        self._counters = self._uploaded(np.array([*self._counter_addresses(), 0], np.uint64))
        self._faults = HostWords(compiled.blocks + 1)
        self._tables: dict[Fit, tuple[NDArray[Any], int]] = {}
        # No peer may signal before the counters are set.
        barrier(self._group.transport)

    def bind(self, layout: Layout, pointers: Pointers, recording: Recording | None = None) -> Enqueue:
        """Prepares launches on these buffers. The first call for each way that they can fit compiles."""
        compiled = self.compiled
        fit, sliced = compiled.fit(layout, pointers.values()), compiled.slicing(layout)
        if not compiled.needs_padded_copies(layout):
            return in_turn(self._stages(sliced, fit, pointers, recording))
        padded = replace(sliced.layout, part_bytes=sliced.layout.padded_part_bytes)
        copies = {(rank, buffer): self._start_of(rank, REGION_OF[buffer]) for rank, buffer in pointers}
        parts = [
            (pointers[key] + part * layout.part_bytes, copies[key] + part * padded.part_bytes, key[1])
            for key in product(compiled.ranks, held_buffers(compiled.program.plan))
            for part in range(layout.parts(key[1]))
        ]
        result = held_buffers(compiled.program.plan)[-1]
        return in_turn(
            [
                *(device_copy(copy, own, layout.part_bytes) for own, copy, _ in parts),
                *self._stages(sliced._replace(layout=padded), fit, copies, recording),
                *(device_copy(own, copy, layout.part_bytes) for own, copy, buffer in parts if buffer is result),
            ]
        )

    def _stages(self, sliced: Slicing, fit: Fit, pointers: Pointers, recording: Recording | None) -> list[Enqueue]:
        compiled, program, layout = self.compiled, self.compiled.program, sliced.layout
        kernel, function = compiled.kernel(fit, traced=bool(recording))
        table, table_address = self._table(fit)
        early = self._group.can_start_early and layout.part_bytes <= _EARLY_START_BYTES
        units = layout.chunk_bytes // (UNIT * compiled.split)
        bases = [0, *(pointers[buffer] for buffer in kernel.user_buffers)]
        arguments = np.zeros((), arguments_layout(kernel.rows_in_arguments * table.shape[1] or len(bases)))
        for field, value in {
            "table": table_address,
            "counters": self._counters,
            "launches": self._launch_counts,
            "aborted": self._aborted,
            "faults": self._faults.address,
            "stamps": recording.address if recording else 0,
            "stamps_per_block": recording.stamps_per_block if recording else 0,
            "units": units,
            "part_bytes": layout.part_bytes,
            "half_bytes": self._map.half_bytes,
            "granule_shift": sliced.granule_units.bit_length() - 1,
            "deadline": min(int(self._deadline_s * 1e9) >> 20, 2**31),
            "overlap": early and compiled.may_overlap,
        }.items():
            arguments[field] = value
        steps: list[Enqueue] = []
        stamps, first_row = iter(recording.around_exchanges if recording else ()), 0
        for stage in program.stages:
            if isinstance(stage, Exchange):
                parcels = self._parcels(stage, layout.chunk_bytes)
                with events.span("transfer", "exchange", size_bytes=sum(parcel.length for parcel in parcels)):
                    exchange = self._group.nccl().exchange(parcels)
                steps += [next(stamps), exchange, next(stamps)] if recording else [exchange]
            elif rows := len(program.blocks_on(compiled.agent, stage)):
                own = table[first_row : first_row + rows]
                values = resolve(own, bases, units, layout.part_bytes).ravel() if kernel.rows_in_arguments else bases
                arguments["first_row"], arguments["values"][: len(values)] = first_row, values
                blocks, cooperative = rows * compiled.split, len(compiled.ranks) > 1
                steps.append(KernelLaunch(function, blocks, compiled.threads, arguments.copy(), cooperative, early))
                first_row += rows
        return steps

    def _start_of(self, rank: int, region: Region) -> int:
        return self._workspaces.addresses[rank] + self._map.offsets[rank][region]

    def _counter_addresses(self) -> Iterator[int]:
        """Of those that this agent's blocks post to or wait on."""
        compiled = self.compiled
        for counter, number in compiled.counters.items():
            if counter.owner in compiled.ranks or (counter.kind != "barrier" and counter.sender in compiled.ranks):
                yield self._start_of(counter.owner, Region.COUNTERS) + number * compiled.split * COUNTER_BYTES

    def _parcels(self, exchange: Exchange, chunk_bytes: int) -> list[Parcel]:
        agent_of = self.compiled.program.topology.agent_of_rank
        return [
            Parcel(
                sent,
                agent_of[far.rank],
                self._start_of(rank, Region.STAGING) + chunk * chunk_bytes,
                chunks * chunk_bytes,
            )
            for source, destination, chunks in exchange.messages
            for sent, (rank, _, chunk), far in ((True, source, destination), (False, destination, source))
            if agent_of[rank] == self.compiled.agent
        ]

    def _table(self, fit: Fit) -> tuple[NDArray[Any], int]:
        """With its address on the device, if the kernel reads it there."""
        if fit not in self._tables:
            kernel, _ = self.compiled.kernel(fit)
            table = build_table(kernel.formulas, self._map, self._workspaces.addresses)
            with events.span("transfer", "table", size_bytes=table.nbytes):
                self._tables[fit] = table, 0 if kernel.rows_in_arguments else self._uploaded(table)
        return self._tables[fit]

    def _uploaded(self, array: NDArray[Any]) -> int:
        self._own_memory.append(address := runtime.malloc(max(1, array.nbytes)))
        upload(address, array, self._group.stream)
        return int(address)

    def skip_launches(self, count: int) -> None:
        """Advances the packets' flag as `count` launches would."""
        counts = download(self._launch_counts, self.compiled.blocks * _WARPS, np.uint32, self._group.stream)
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
        rows = {fit: self.compiled.kernel(fit)[0].rows for fit in self._tables}
        slots = (rows[Fit(records[b] >> 1 & 3)][b // self.compiled.split][records[b] >> 3] for b in blocks)
        waits = list(dict.fromkeys(slot.wait for slot in slots if slot.wait))
        plan = self.compiled.program.plan
        raise DeadlockError(
            f"{plan.origin}: deadlock: after {self._deadline_s:.3g} s, {describe_waits(plan, waits)}. Make sure that "
            "each wait has a signal or packet that is sent first. If a peer is only slow, raise the timeout."
        )

    def free(self) -> None:
        self._workspaces.free()
        for address in self._own_memory:
            runtime.free(address)
        self._faults.free()
