"""Runs thread blocks, written as generators, until all have finished or none can move."""

from collections import defaultdict, deque
from collections.abc import Generator, Hashable, Iterable
from random import Random
from typing import NamedTuple

from orch.plans.ir import Counter, Operand, SimpleOp


class Blocked(NamedTuple):
    op: SimpleOp
    awaited: Counter | Operand  # a counter, or one chunk of packets
    until: Hashable = None  # what wakes it, if not every change of `awaited`


Task = Generator[Blocked | None, None, None]  # None offers the turn to another block


class Scheduler:
    """With `random`, any ready block may go next. Without, a block runs until it has to wait."""

    def __init__(self, random: Random | None = None) -> None:
        self._random = random
        self._ready: deque[Task] = deque()
        self._asleep: dict[Hashable, list[tuple[Task, Blocked]]] = defaultdict(list)

    def wake(self, changed: Hashable) -> None:
        """The blocks that wait on it will look again."""
        if changed in self._asleep:
            self._ready += (task for task, _ in self._asleep.pop(changed))

    def run(self, tasks: Iterable[Task]) -> list[Blocked]:
        """Returns the waits that can never end."""
        self._ready += tasks
        while self._ready:
            if self._random:
                self._ready.rotate(self._random.randrange(len(self._ready)))
            task = self._ready.popleft()
            for waiting in task:
                if waiting:
                    self._asleep[waiting.until or waiting.awaited].append((task, waiting))
                    break
                if self._random and self._random.random() < 0.25:
                    self._ready.append(task)
                    break
        stuck = [waiting for sleepers in self._asleep.values() for _, waiting in sleepers]
        return sorted(stuck, key=lambda waiting: waiting.op.site[:3])
