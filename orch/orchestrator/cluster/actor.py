"""What runs inside each Ray actor: an agent, a mailbox to its peers, and its log."""

import logging
import os
import queue
import socket
import threading
from logging.handlers import QueueHandler
from typing import Any, NamedTuple, TypeVar

import ray

from orch.agents.agent import Agent
from orch.errors import OrchError
from orch.runtime.installation import installed_versions
from orch.tracing.events import Event

T = TypeVar("T")


class Location(NamedTuple):
    node: str
    host: str
    gpu_ids: list[str]
    versions: dict[str, str]
    pid: int


class Reply(NamedTuple):
    value: Any
    error: OrchError | None
    log: list[logging.LogRecord]
    events: list[Event]


class RayTransport:
    def __init__(self, index: int, peers: list[Any], mailbox: "Mailbox") -> None:
        self.index, self.size = index, len(peers)
        self._peers, self._mailbox = peers, mailbox
        self._round = 0

    def all_to_all(self, parcels: list[T]) -> list[T]:
        """Waits without a deadline: the driver watches every agent, and kills the group if one fails."""
        self._round += 1
        for agent, (peer, parcel) in enumerate(zip(self._peers, parcels, strict=True)):
            if agent == self.index:
                self._mailbox.put((self._round, agent), parcel)
            else:
                peer.deliver.remote((self._round, self.index), parcel)
        return [self._mailbox.take((self._round, sender)) for sender in range(self.size)]


class Mailbox:
    def __init__(self) -> None:
        self._parcels: dict[tuple[int, int], Any] = {}
        self._arrival = threading.Condition()

    def put(self, label: tuple[int, int], parcel: object) -> None:
        with self._arrival:
            self._parcels[label] = parcel
            self._arrival.notify()

    def take(self, label: tuple[int, int]) -> Any:
        with self._arrival:
            self._arrival.wait_for(lambda: label in self._parcels)
            return self._parcels.pop(label)


class AgentActor:
    """Runs with two threads, so that parcels arrive while the agent works."""

    def __init__(self, log_level: int) -> None:
        self._mailbox = Mailbox()
        self._agent: Agent | None = None
        self._log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logger = logging.getLogger("orch")
        logger.setLevel(log_level)
        logger.addHandler(QueueHandler(self._log))

    def locate(self) -> Reply:
        context = ray.get_runtime_context()
        gpu_ids = context.get_accelerator_ids()["GPU"]
        return Reply(
            Location(context.get_node_id(), socket.gethostname(), gpu_ids, installed_versions(), os.getpid()),
            None,
            [],
            [],
        )

    def deliver(self, label: tuple[int, int], parcel: object) -> None:
        self._mailbox.put(label, parcel)

    def start(self, backend: str, with_nccl: bool, index: int, peers: list[Any], visible_gpus: list[str]) -> Reply:
        def create() -> None:
            node = ray.get_runtime_context().get_node_id()
            self._agent = Agent(backend, RayTransport(index, peers, self._mailbox), node, with_nccl)

        # Ray hides the peers' GPUs, which IPC needs. CUDA has not started yet, so this still counts.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible_gpus)
        return self._reply(create)

    def call(self, method: str, *arguments: object) -> Reply:
        return self._reply(lambda: getattr(self._agent, method)(*arguments))

    def _reply(self, work: Any) -> Reply:
        value = failure = None
        try:
            value = work()
        except OrchError as error:
            failure = error
        log = [self._log.get() for _ in range(self._log.qsize())]
        return Reply(value, failure, log, self._agent.take_events() if self._agent else [])
