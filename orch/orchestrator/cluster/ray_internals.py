"""Every private name of Ray's that orch relies on. A test fails when one moves, and pyproject.toml pins the version."""

import functools
import json
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray._private import ray_constants, services
from ray._private.state import available_resources_per_node
from ray._private.worker import get_dashboard_url, global_worker
from ray._raylet import AuthenticationTokenLoader
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.dashboard.modules.job.common import JOB_LOGS_PATH_TEMPLATE
from ray.experimental.internal_kv import internal_kv_get_gcs_client

HEAD_RESOURCE = "node:__internal_head__"
RAY_COMMAND = (sys.executable, "-m", "ray.scripts.scripts")
UNMANAGED_NODE_TYPE = "node_"  # and then its id
VITAL_PROGRAMS = ("raylet", "gcs_server")
# Without this file in its home, Ray asks cloud metadata services where it runs, even with statistics off.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return dict(available_resources_per_node())


def dashboard_address() -> str | None:
    address: str | None = get_dashboard_url()
    return address


def has_autoscaler() -> bool | None:
    """None before its first report. Every cluster has a monitor, but only a launcher's nodes have types and ids."""
    if is_autoscaler_v2(fetch_from_server=True):
        return any(node.instance_id for node in _status_v2().cluster_resource_state.node_states)
    kinds = _report_v1().get("active_nodes")
    return any(not kind.startswith(UNMANAGED_NODE_TYPE) for kind in kinds) if kinds else None


def is_starting_nodes() -> bool:
    if is_autoscaler_v2(fetch_from_server=True):
        state = _status_v2().autoscaling_state
        return bool(state.pending_instance_requests or state.pending_instances)
    return any(_report_v1().get(key) for key in ("pending_nodes", "pending_launches"))


def _status_v2() -> Any:
    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status())


def _report_v1() -> dict[str, Any]:
    status = internal_kv_get_gcs_client().internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None)
    return dict(json.loads(status or "{}").get("autoscaler_report", {}))


def forget_token() -> None:
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray reads the variable for this when it is imported, which the caller may have done long ago."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def withholding(names: Collection[str]) -> Iterator[None]:
    """Keeps these variables from the processes that Ray starts. Unsetting them would hide them from other threads."""
    popen = services.ConsolePopen

    def start(command: list[str], *, env: dict[str, str], **options: Any) -> Any:
        return popen(command, env={name: value for name, value in env.items() if name not in names}, **options)

    services.ConsolePopen = start
    try:
        yield
    finally:
        services.ConsolePopen = popen


def private_start_options(address: str, folder: Path) -> dict[str, str]:
    """For `ray.init`."""
    return {"_node_ip_address": address, "_temp_dir": str(folder)}


def nsight_environment(options: dict[str, str]) -> dict[str, Any]:
    return {"_nsight": options}


def exit_actor(actor: Any) -> Any:
    """Unlike `ray.kill`, it lets the process end by itself."""
    return actor.__ray_terminate__.remote()


def job_log(job: str) -> Path:
    """On the head node."""
    return Path(global_worker.node.get_logs_dir_path(), JOB_LOGS_PATH_TEMPLATE.format(submission_id=job))


def limit_requests(job_client: Any, seconds: float) -> None:
    job_client._do_request = functools.partial(job_client._do_request, timeout=seconds)


def job_details(job_client: Any, job: str) -> dict[str, Any] | None:
    """None for an unknown Job, which the public call tells from a failure only in its wording."""
    reply = job_client._do_request("GET", f"/api/jobs/{job}")
    if reply.status_code not in (200, 404):
        job_client._raise_error(reply)
    return dict(reply.json()) if reply.status_code == 200 else None
