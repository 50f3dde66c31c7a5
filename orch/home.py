"""Where orch keeps its state."""

import os
from pathlib import Path

import platformdirs


def orch_home() -> Path:
    return Path(os.environ.get("ORCH_HOME") or platformdirs.user_data_dir("orch")).expanduser().absolute()
