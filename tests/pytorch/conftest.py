import os
from importlib.util import find_spec

# The test modules import PyTorch, so without it they cannot even be collected. CI installs it, and must not skip them.
collect_ignore_glob = [] if find_spec("torch") or os.environ.get("ORCH_TEST_EVERYTHING") else ["test_*.py"]
