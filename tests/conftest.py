import functools
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.in_process import KEEP_STREAMS_CONCURRENT
from orch.agents.nvml import visible_gpu_count

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", NCCL_SOCKET_IFNAME="lo")
os.environ.pop("RAY_ADDRESS", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (visible_gpu_count() and find_spec("cupy")):
        pytest.skip("needs an NVIDIA GPU and CuPy")
    if item.get_closest_marker("gpu"):
        start_cuda()


@functools.cache
def start_cuda():
    """With settings for this process alone: loading all of NCCL and PyTorch eagerly would slow each child's start."""
    import cupy

    from orch.orchestrator.local_ray import environment

    with environment(KEEP_STREAMS_CONCURRENT):
        cupy.cuda.runtime.free(0)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Shared, so that each kernel compiles once."""
    os.environ["ORCH_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_DB_URL", f"sqlite:///{tmp_path}/orch.db")
    return tmp_path / "orch.db"


@pytest.fixture
def saved(tmp_path):
    def save(plan, name=None):
        path = tmp_path / (name or f"{plan.digest[:8]}.json")
        path.write_bytes(plan.source)
        return path

    return save


def command(*arguments):
    return [sys.executable, "-m", "orch", *map(str, arguments)]


def cli(*arguments, status=0, **environment):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, env=os.environ | environment)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli_json(*arguments, **options):
    return [json.loads(line) for line in cli(*arguments, "--json", **options).stdout.splitlines()]


@contextmanager
def ray_cluster(*nodes):
    """Real Ray nodes on loopback. Each is given as its arguments, with `env` for its processes' variables."""
    from ray.cluster_utils import Cluster

    from orch.orchestrator.local_ray import environment, private_ray

    with private_ray() as private:
        with private.starting(), environment({"RAY_TMPDIR": str(private.folder)}):
            cluster = Cluster()
            for number, node in enumerate(nodes):
                arguments = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "node_name": f"node{number}"} | node
                if number == 0:
                    arguments |= {"include_dashboard": False}
                with environment(arguments.pop("env", {})):
                    cluster.add_node(**arguments)
        try:
            yield cluster.address
        finally:
            private.note_descendants()
            cluster.shutdown()


def gpu_node(claims=1, device="0"):
    """A node that takes one GPU for several."""
    return {"num_gpus": claims, "env": {"CUDA_VISIBLE_DEVICES": ",".join([device] * claims)}}
