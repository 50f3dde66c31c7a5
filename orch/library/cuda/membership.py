"""A rank's place in a group that formed over NCCL alone."""

import logging
from contextlib import suppress

import cupy

from orch.library.cuda.calls import PreparedCalls
from orch.runtime.cuda.group import CudaGroup
from orch.runtime.cuda.launching import explained_cuda_errors
from orch.runtime.cuda.nccl_transport import NcclTransport, within

_logger = logging.getLogger(__name__)
_SHUTDOWN_SECONDS = 5


class Membership:
    def __init__(
        self, rank: int, size: int, unique_id: bytes, device: int | None, deadline_s: float, node: str
    ) -> None:
        with explained_cuda_errors(), cupy.cuda.Device(device):
            self.transport = NcclTransport(rank, size, unique_id, deadline_s)
            self.group = CudaGroup(self.transport, node, self.transport.nccl)
            self.token = cupy.empty(1, "int32")  # a barrier is an allreduce of this
        for note in self.group.peer_notes:
            _logger.warning("Rank %d: %s", rank, note)
        self.calls = PreparedCalls(self.group, deadline_s)

    def leave(self) -> None:
        """NCCL's shutdown waits for the caller's graphs to be freed. It is then left to finish by itself."""
        with self.group.device, suppress(TimeoutError):
            within(_SHUTDOWN_SECONDS, self.transport.close)
