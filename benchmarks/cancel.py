"""How soon `orch cancel` frees a GPU whose kernel hangs. It needs a GPU that nothing else uses.

python -m benchmarks.cancel
"""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pynvml

import orch
from orch import processes
from tests.support.servers import eventually, named, orch_output, service, service_family

EXAMPLES = Path(__file__).parents[1] / "examples"


def cancel_hung_kernel() -> tuple[float, psutil.Process]:
    """Returns when the command began, and the agent that hung, once that has gone."""
    run = orch.submit(EXAMPLES / "findings" / "deadlock.json", sizes="1G", check=False, timeout=600, detach=True)
    eventually(lambda: "measuring" in orch_output("logs", run.id))
    (agent,) = named(service_family(), "ray::AgentActor")
    pynvml.nvmlInit()
    time.sleep(5)  # for the kernel to compile and start
    eventually(lambda: pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(0)).gpu == 100)
    started = time.monotonic()
    orch_output("cancel", run.id)
    eventually(lambda: not processes.still_runs(agent), 60)
    return started, agent


def main() -> None:
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    with TemporaryDirectory() as home:
        os.environ.update(ORCH_HOME=home, ORCH_DB_URL=f"{home}/orch.db", CUDA_VISIBLE_DEVICES="0")
        with service():
            for _ in range(3):
                started, _ = cancel_hung_kernel()
                eventually(lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu).used <= idle + (64 << 20))
                seconds = time.monotonic() - started
                following = orch.submit(EXAMPLES / "allreduce_direct_n16.json", sizes="1M")
                print(f"The GPU was free {seconds:.1f} s after 'orch cancel' began. The next run {following.state}.")


if __name__ == "__main__":
    main()
