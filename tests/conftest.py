import functools
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from orch.runtime.nvml import visible_gpu_count
from tests.support.in_process import KEEP_STREAMS_CONCURRENT
from tests.support.servers import postgres_programs, postgres_server, ray_nodes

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

    from orch.orchestrator.cluster.private_ray import environment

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


def require(found, what):
    """CI installs everything, so there a missing program is a failure."""
    if not found:
        (pytest.fail if os.environ.get("ORCH_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def postgres():
    require(postgres_programs() and find_spec("psycopg"), "a PostgreSQL server's programs, such as pg_ctl, and psycopg")
    with postgres_server() as server:
        yield server


def new_database(kind, request, folder):
    return request.getfixturevalue("postgres").new_database() if kind == "postgres" else f"sqlite:///{folder}/orch.db"


@pytest.fixture(params=["sqlite", "postgres"])
def either_database(request, database, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_DB_URL", url := new_database(request.param, request, tmp_path))
    return url


@contextmanager
def browser_page():
    """Headless Chromium, which can resolve no name, and so reaches nothing beyond loopback."""
    require(find_spec("playwright") and (program := shutil.which("chromium")), "chromium on the PATH, and playwright")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*flags, "--no-proxy-server"])
        yield browser.new_page(viewport={"width": 1500, "height": 700})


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
    with ray_nodes() as cluster:
        for node in nodes:
            cluster.add(node)
        yield cluster.address


def gpu_node(claims=1, device="0"):
    """A node that takes one GPU for several."""
    return {"num_gpus": claims, "env": {"CUDA_VISIBLE_DEVICES": ",".join([device] * claims)}}
