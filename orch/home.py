"""Where orch keeps its state."""

import getpass
import os
from pathlib import Path

import platformdirs


def orch_home() -> Path:
    return Path(os.environ.get("ORCH_HOME") or platformdirs.user_data_dir("orch")).expanduser().absolute()


def current_user() -> str:
    """ORCH_USER tells apart people who share an account."""
    try:
        return os.environ.get("ORCH_USER") or getpass.getuser()
    except (KeyError, OSError):  # an id with no name, as in a container
        return str(os.getuid())
