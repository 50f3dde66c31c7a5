"""Importing this registers the back end for `torch.distributed.init_process_group("orch")`."""

from orch.torch.counts import calls
from orch.torch.group import register
from orch.torch.memory import empty, lend_buffers

__all__ = ["calls", "empty", "lend_buffers"]

register()
