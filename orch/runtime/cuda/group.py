"""A communicator group: which agents reach each other's memory, and how the others are reached."""

import os
import socket
from collections import Counter as Tally
from collections.abc import Mapping
from typing import NamedTuple

import cupy
from cupy.cuda import runtime

from orch.errors import ResourceError
from orch.runtime.cuda.memory import IslandMemory, Key, process_identity
from orch.runtime.cuda.nccl import Nccl, new_unique_id
from orch.runtime.transport import Transport, all_gather

_PEER_ACCESS_ALREADY_ENABLED = 704


class Member(NamedTuple):
    node: str
    host: str
    process: str
    pci_bus_id: str
    multiprocessors: int


class CudaGroup:
    """Formed collectively, on each agent's current device."""

    def __init__(self, transport: Transport, node: str, nccl: Nccl | None = None) -> None:
        self.transport, self._nccl = transport, nccl
        self.device = cupy.cuda.Device()
        self.device.use()
        self.capability = int(self.device.compute_capability)
        if self.capability < 70:
            raise ResourceError("orch needs a GPU of compute capability 7.0 or later. Use --backend cpu here.")
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.own = Member(
            node,
            socket.gethostname(),
            process_identity(),
            self.device.pci_bus_id,
            self.device.attributes["MultiProcessorCount"],
        )
        self.members = all_gather(transport, self.own)
        self.islands = find_islands(all_gather(transport, [self._reaches(member) for member in self.members]))
        self.island = [agent for agent, island in enumerate(self.islands) if island == self.islands[transport.index]]

    def _reaches(self, member: Member) -> bool:
        if member.node != self.own.node:
            return False
        if member.pci_bus_id == self.own.pci_bus_id:
            return True
        try:
            peer = runtime.deviceGetByPCIBusId(member.pci_bus_id)
        except runtime.CUDARuntimeError:  # hidden from this process
            return False
        if not runtime.deviceCanAccessPeer(self.device.id, peer):
            return False
        if member.process == self.own.process:  # otherwise, opening an IPC handle does this
            try:
                runtime.deviceEnablePeerAccess(peer)
            except runtime.CUDARuntimeError as error:
                return bool(error.status == _PEER_ACCESS_ALREADY_ENABLED)
        return True

    def sharing_device_with(self, agent: int) -> list[int]:
        """The agents whose kernels run at the same time as `agent`'s, on its GPU. Processes take turns."""
        return [peer for peer, member in enumerate(self.members) if member == self.members[agent]]

    @property
    def most_on_one_gpu(self) -> int:
        return max(Tally((member.host, member.pci_bus_id) for member in self.members).values())

    def nccl(self) -> Nccl:
        """The first call is collective."""
        if not self._nccl:
            gpus = [(member.host, member.pci_bus_id) for member in self.members]
            if len(set(gpus)) < len(gpus):
                # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
                os.environ["NCCL_HOSTID"] = f"{self.own.host}-agent-{self.transport.index}"
            if len({member.host for member in self.members}) == 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            unique_id, *_ = all_gather(self.transport, b"" if self.transport.index else new_unique_id())
            self._nccl = Nccl(self.transport.size, unique_id, self.transport.index)
        return self._nccl

    def allocate(self, lengths: Mapping[Key, int]) -> IslandMemory[Key]:
        return IslandMemory(lengths, self.transport, self.island, self.stream)


def find_islands(reaches: list[list[bool]]) -> tuple[int, ...]:
    """Each agent joins the first island whose every member it reaches, and is reached by."""
    islands: list[list[int]] = []
    numbers = []
    for agent in range(len(reaches)):
        fitting = (
            number
            for number, members in enumerate(islands)
            if all(reaches[agent][member] and reaches[member][agent] for member in members)
        )
        numbers.append(next(fitting, len(islands)))
        if numbers[-1] == len(islands):
            islands.append([])
        islands[numbers[-1]].append(agent)
    return tuple(numbers)
