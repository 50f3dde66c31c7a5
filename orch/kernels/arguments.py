"""The host's declarations of the structures in calls.cuh, guards.cuh and frame.cuh."""

from ctypes import Structure, c_uint32, c_uint64
from enum import IntEnum
from struct import Struct

# The bits of a running sum of signatures, from the lowest: whether its sender has given up, and its count of calls.
HAS_GIVEN_UP, COUNT_BITS, ONE_CALL, SIGNATURE_SHIFT = 1, 0x1FE, 2, 9
SIGNATURE_WORDS = 2
SUMS_OFFSET, SUMS_BYTES = 128, 16  # in a mailbox
TICK_SECONDS = 2**20 / 1e9
NO_BLOCK = 2**32 - 1


class Fault(IntEnum):
    NONE = 0
    TIMED_OUT = 1
    UNLIKE = 2
    UNLIKE_ACROSS_ISLANDS = 3
    ABORTED = 4


class HostRequest(IntEnum):
    NONE = 0
    ABORT = 1
    TRAP = 2


class CallStatus(Structure):
    """The evidence of a fault follows it in memory."""

    _fields_ = (
        ("request", c_uint32),
        ("deadline", c_uint32),
        ("traps", c_uint32),
        ("fault", c_uint32),
        ("is_inside_nccl", c_uint32),
        ("ticket", c_uint64),
        ("calls", c_uint64),
        ("signature", c_uint64 * SIGNATURE_WORDS),
    )


class Check(Structure):
    _fields_ = (
        ("signature", c_uint64 * SIGNATURE_WORDS),
        ("ticket", c_uint64),
        ("is_new_call", c_uint32),
        ("sums", c_uint32),
        ("mailbox", c_uint64),
        ("outboxes", c_uint64),
        ("status", c_uint64),
    )


CALL_OF_CHECK = Struct(f"={SIGNATURE_WORDS}QQI")  # its first three fields, which change with each call


class GuardArguments(Structure):
    _fields_ = (
        ("check", Check),
        ("own_row", c_uint64),
        ("rows", c_uint64),
        ("ranks", c_uint32),
    )


class Arguments(Structure):
    """The `values` of a plan's kernel follow it in memory."""

    _fields_ = (
        ("check", Check),
        ("stamps", c_uint64),
        ("stamps_per_block", c_uint64),
        ("counters", c_uint64),
        ("places", c_uint64),
        ("table", c_uint64),
        ("units", c_uint64),
        ("part_bytes", c_uint64),
        ("launches", c_uint64),
        ("aborted", c_uint64),
        ("half_bytes", c_uint64),
        ("granule_shift", c_uint32),
        ("overlap", c_uint32),
        ("first_row", c_uint32),
        ("checking_block", c_uint32),
    )
