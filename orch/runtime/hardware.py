"""Decisions that follow from what a machine reports: which agents use each other's memory, and how kernels start."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

IPC_GRANULE = 2 << 20  # below this, the driver packs several allocations into one exportable block


class Apart(StrEnum):
    """Why they go through NCCL instead."""

    DISABLED = "NCCL_P2P_DISABLE or NCCL_P2P_LEVEL turns peer access off"
    MIG = "MIG instances cannot reach each other's memory"
    NO_ACCESS = "their GPUs have no peer access"
    NO_ATOMICS = "their link has no atomics, which signals need"
    HIDDEN = (
        "a peer's GPU is hidden from this process, and NVML cannot say whether their link has atomics. "
        "List all the node's GPUs in CUDA_VISIBLE_DEVICES, and choose one with `device`"
    )
    NO_IPC = (
        "CUDA IPC failed between them. Containers need the host's IPC and process namespaces, and some drivers need "
        "all the node's GPUs in CUDA_VISIBLE_DEVICES"
    )
    FAULTY = "a test read, write or signal between their GPUs was lost. Check the IOMMU and PCIe ACS settings"


class Member(NamedTuple):
    node: str
    host: str
    process: str
    pci_bus_id: str
    uuid: str  # unlike the bus id, it tells MIG instances apart
    multiprocessors: int
    is_mig: bool = False
    declines_peers: bool = False


class Link(NamedTuple):
    """What CUDA or NVML says of the link to another GPU."""

    has_access: bool
    has_atomics: bool


class Probe(NamedTuple):
    """What came of trying a peer's memory."""

    mapped: bool
    read: bool = False
    written: bool = False
    signalled: bool = False


def declines_peers(environment: Mapping[str, str]) -> bool:
    disable, level = (environment.get(name, "").strip().upper() for name in ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"))
    return disable == "1" or level in ("LOC", "0")


def ruled_out(own: Member, peer: Member, link: Link | None) -> Apart | None:
    """`link` is None if nothing is known of it. A test cannot show that atomics are safe, so it is then not used."""
    if own.declines_peers or peer.declines_peers:
        return Apart.DISABLED
    if own.uuid == peer.uuid:
        return None
    if own.is_mig or peer.is_mig:
        return Apart.MIG
    if link is None:
        return Apart.HIDDEN
    if not all(link):
        return Apart.NO_ATOMICS if link.has_access else Apart.NO_ACCESS
    return None


def found_wanting(probe: Probe) -> Apart | None:
    if not probe.mapped:
        return Apart.NO_IPC
    return None if all(probe) else Apart.FAULTY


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


def describe_apart(reason: Apart) -> str:
    return f"GPUs of one node exchange data through NCCL, because {reason}."


def can_start_early(capability: int, driver_cuda: int) -> bool:
    """Dependent launch needs Hopper, and in a graph the driver of CUDA 12.3, whose number is 12030."""
    return capability >= 90 and driver_cuda >= 12030
