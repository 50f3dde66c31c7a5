"""Starts PyTorch programs on loopback, with their ranks sharing a GPU if there are too few."""

import os
import subprocess
import sys

from tests.support.samples import ROOT
from tests.support.servers import free_port


def torchrun(ranks, *program, **environment):
    """Returns what the ranks printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launcher, *map(str, program)], capture_output=True, text=True, env=variables | environment, cwd=ROOT
    )
    if done.returncode:
        raise RuntimeError(f"{done.stdout}\n{done.stderr[:6000]}")
    return done.stdout


def choose_device():
    """In a rank, before its group is made."""
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
