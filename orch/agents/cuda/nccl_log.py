"""Keeps what NCCL prints in an agent, whose own output goes with Ray's folder."""

import logging
import os
import tempfile

_logger = logging.getLogger(__name__)


class NcclLog:
    """Created before NCCL starts in the process. A file that the user has named is left to them."""

    def __init__(self) -> None:
        # With no name, it cannot be left behind by an agent that is killed.
        self._file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        wanted = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": f"/proc/self/fd/{self._file.fileno()}"}
        self.variables = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(self.variables)

    def forward(self) -> None:
        for line in filter(None, map(str.strip, self._file.readlines())):
            _logger.log(logging.WARNING if "NCCL WARN" in line else logging.INFO, "%s", line)
