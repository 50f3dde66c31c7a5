"""Importing this registers the back end for `torch.distributed.init_process_group("orch")`."""

from orch.library.pytorch.group import register
from orch.library.pytorch.memory import empty, lend_buffers
from orch.library.pytorch.routing import calls

__all__ = ["calls", "empty", "lend_buffers"]

register()
