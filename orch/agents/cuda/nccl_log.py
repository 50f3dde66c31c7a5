"""Keeps what NCCL prints in an agent, whose own output goes with Ray's folder."""

import logging
import os
import tempfile

_logger = logging.getLogger(__name__)
_OF_TUNING = "INIT,TUNING"


class NcclLog:
    """Created before NCCL starts. A file that the user has named is left to them, unless orch `needs_choices`."""

    def __init__(self, needs_choices: bool) -> None:
        # With no name, it cannot be left behind by an agent that is killed.
        self._file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.users_own = {name: value for name, value in os.environ.items() if name.startswith("NCCL_DEBUG")}
        self._wants_all = self.users_own.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        wanted = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": f"/proc/self/fd/{self._file.fileno()}"}
        if needs_choices:
            asked = self.users_own.get("NCCL_DEBUG_SUBSYS", "")
            subsystems = f"{asked},{_OF_TUNING}" if asked and asked[0] != "^" else _OF_TUNING
            os.environ.update(wanted, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS=subsystems)
        else:
            os.environ.update(wanted | self.users_own)
        self._unread: list[str] = []
        self._keeps_lines, self._last_words = needs_choices, ""

    def take(self) -> list[str]:
        """The lines since the last call."""
        self.forward()
        lines, self._unread = self._unread, []
        return lines

    def forward(self) -> None:
        for line in filter(None, map(str.strip, self._file.readlines())):
            self._unread += [line] * self._keeps_lines
            # Each launch of a graph's hundreds says the same.
            before, self._last_words = self._last_words, line.partition(" NCCL ")[2] or line
            if self._last_words != before and (self._wants_all or "NCCL WARN" in line):
                _logger.log(logging.WARNING if "NCCL WARN" in line else logging.INFO, "%s", line)
