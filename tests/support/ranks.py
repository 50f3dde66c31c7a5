"""Runs a function in a process for each rank, on loopback. The ranks share a GPU if there are too few."""

import multiprocessing
import os
import pickle
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tests.support.servers import free_port

# PyTorch takes seconds to import, so ranks are forked from a server that has done that and has not started CUDA.
_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(
    ["orch.torch", "orch.communicator.cuda.member", "torch._dynamo", "torch.distributed.fsdp", "pytest", __name__]
)
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


class Outcome(NamedTuple):
    value: Any
    error: str | None  # a traceback, or why the rank left none
    output: str
    ended_at: float


def outcomes(ranks, program, *arguments, seconds=240, awaited=None, grace_seconds=15, fresh=False, **variables):
    """Returns each rank's outcome, once the `awaited` ones have ended or `grace_seconds` after one of them has failed.

    Ranks that are `fresh` start and end as a script does.
    """
    context = multiprocessing.get_context("spawn") if fresh else _FORKING
    variables = os.environ | variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with TemporaryDirectory() as folder:
        places = [Path(folder, str(rank)) for rank in range(ranks)]
        processes = [
            context.Process(target=_run, args=(rank, ranks, variables, place, program, arguments))
            for rank, place in enumerate(places)
        ]
        try:
            for process in processes:
                process.start()
            ended = _await(
                processes, range(ranks) if awaited is None else awaited, time.time() + seconds, grace_seconds
            )
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()
        return [_outcome(place, processes[rank], ended.get(rank)) for rank, place in enumerate(places)]


def on_ranks(ranks, program, *arguments, **options):
    """Returns what the program returned on each rank. Every rank must succeed."""
    found = outcomes(ranks, program, *arguments, **options)
    failed = [f"rank {rank}: {each.error}\n{each.output}" for rank, each in enumerate(found) if each.error]
    assert not failed, "\n".join(failed)
    return [each.value for each in found]


def _await(processes, awaited, deadline, grace_seconds):
    ended = {}
    while time.time() < deadline and not ended.keys() >= set(awaited):
        ended |= {rank: time.time() for rank, each in enumerate(processes) if rank not in ended and not each.is_alive()}
        if any(processes[rank].exitcode for rank in ended if rank in awaited):  # its peers may wait for it for long
            deadline = min(deadline, time.time() + grace_seconds)
        time.sleep(0.02)
    return ended


def _outcome(place, process, ended_at):
    output = place.read_text(errors="replace") if place.exists() else ""
    value, error = None, "it was still running" if ended_at is None else f"it ended with {process.exitcode}"
    if place.with_suffix(".result").exists():
        value, raised = pickle.loads(place.with_suffix(".result").read_bytes())
        error = raised or (error if process.exitcode else None)
    return Outcome(value, error, output, ended_at or float("inf"))


def _run(rank, ranks, variables, place, program, arguments):
    os.environ.clear()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", TORCH_FR_DUMP_TEMP_FILE=f"{place}.dump")
    os.environ.update(variables, RANK=str(rank), WORLD_SIZE=str(ranks), NCCL_HOSTID=f"rank-{rank}")
    with place.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        result = program(rank, *arguments), None
    except BaseException:
        result = None, traceback.format_exc()
    place.with_suffix(".result").write_bytes(pickle.dumps(result))
    sys.exit(bool(result[1]))


def start(backend="orch", seconds=120, bound=False, **options):
    """Joins the default group from within a rank, and returns the rank's device."""
    import torch
    import torch.distributed as dist

    import orch.torch  # noqa: F401

    torch.set_num_threads(1)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count()))
    timeout = seconds and timedelta(seconds=seconds)
    dist.init_process_group(backend, timeout=timeout, device_id=device if bound else None, **options)
    return device


def counted(work):
    """Returns the work's result, and how many of its calls ran on orch and on the fall-back."""
    import orch.torch

    before, result, after = orch.torch.calls(), work(), orch.torch.calls()
    return result, after["orch"] - before["orch"], after["fallback"] - before["fallback"]
