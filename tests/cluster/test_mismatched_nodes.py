import os

import pytest

from tests.support.commands import cli
from tests.support.samples import FAMILIES
from tests.support.servers import ray_cluster


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The second node has another NCCL installed."""
    site = tmp_path_factory.mktemp("site")
    (record := site / "nvidia_nccl_cu13-2.1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: nvidia-nccl-cu13\nVersion: 2.1.0\n")
    pytest.importorskip("nvidia.nccl", reason="NCCL comes with the cuda12 or cuda13 extra")
    with ray_cluster({}, {"env": {"PYTHONPATH": f"{site}:{os.environ.get('PYTHONPATH', '')}"}}) as address:
        yield address


def test_doctor_and_a_run_name_the_mismatch(address, saved):
    run = ("submit", saved(FAMILIES["put"]), "--nodes", 2, "--backend", "cpu")
    for arguments in (run, ("doctor",)):
        done = cli(*arguments, "--address", address, status=1)
        assert "nccl differs" in done.stdout + done.stderr and "has 2.1.0" in done.stdout + done.stderr
