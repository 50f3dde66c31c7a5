"""A real Slurm on one host. It runs in a network namespace of its own, which has nothing but loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.servers import eventually

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "srun", "sinfo", "unshare", "nsenter", "ip")
# Slurm resolves no IPv4 address, not even 127.0.0.1, unless the host has some other one.
_HOLD_THE_NAMESPACE = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo && exec sleep 3600"


def can_run_slurm():
    return os.geteuid() == 0 and all(map(shutil.which, PROGRAMS))


def _configuration(folder, nodes):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmUser": "root",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/spool-%n",
        "SlurmctldPidFile": f"{folder}/slurmctld.pid",
        "SlurmdPidFile": f"{folder}/slurmd-%n.pid",
        "SlurmdParameters": "config_overrides",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += (
        f"NodeName={name} NodeAddr=127.0.0.1 NodeHostname={host} Port={7000 + at} CPUs=2"
        for at, name in enumerate(nodes)
    )
    return "\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES State=UP", ""])


@contextmanager
def slurm(nodes):
    """Yields a function that runs a command beside the daemons."""
    with TemporaryDirectory(prefix="slurm-") as folder, ExitStack() as cleanup:
        Path(folder, "slurm.conf").write_text(_configuration(folder, nodes))
        variables = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf"}

        def start(*command, **options):
            process = cleanup.enter_context(subprocess.Popen(command, env=variables, **options))
            cleanup.callback(process.terminate)
            return process

        holder = start("unshare", "--net", "sh", "-c", _HOLD_THE_NAMESPACE, stdout=subprocess.PIPE)
        if not holder.stdout.readline():
            raise RuntimeError("no network namespace could be made")
        inside = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")

        def run(*command, **more):
            words = [*inside, *map(str, command)]
            return subprocess.run(words, env=variables | more, capture_output=True, text=True, timeout=500)

        start(*inside, "slurmctld", "-D")
        for name in nodes:
            start(*inside, "slurmd", "-D", "-N", name)
        eventually(lambda: run("sinfo", "-h", "-N", "-o", "%T").stdout.split() == ["idle"] * len(nodes), 60)
        yield run
