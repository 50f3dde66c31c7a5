"""How soon `orch cancel` frees a GPU whose kernel hangs. It needs a GPU that nothing else uses.

python -m benchmarks.cancel
"""

import os
import time
from tempfile import TemporaryDirectory

import pynvml

import orch
from tests.support.hung_kernel import cancel_hung_kernel
from tests.support.samples import EXAMPLES
from tests.support.servers import eventually, service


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
