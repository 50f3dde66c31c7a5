"""The `orch` command's start. Imports are most of a short command's time, so as little as possible is loaded."""

import atexit
import gc
import io
import sys

from orch.cli.password import hide_password

_ALLOCATIONS_PER_COLLECTION = 500_000


def main() -> None:
    hide_password()
    # Collecting during SQLAlchemy's import, and again at the exit, takes a third of a short command's time.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    from orch.cli.registry import build_app

    build_app(sys.argv[1] if len(sys.argv) > 1 else "")(prog_name="orch")
