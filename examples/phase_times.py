"""A small tool built on callbacks: it prints where each agent's host time went.

Inside the agents: orch submit examples/allreduce_twoshot_n8.json --callback examples.phase_times:on_event
From Python:       python examples/phase_times.py examples/allreduce_twoshot_n8.json
"""

import sys
from collections import Counter

import orch

entered: dict[int, int] = {}
nanoseconds: Counter[str] = Counter()


def on_event(event: orch.Event) -> None:
    if event.phase == "enter":
        entered[event.correlation_id] = event.time_ns
        return
    nanoseconds[f"{event.domain}/{event.name}"] += event.time_ns - entered.pop(event.correlation_id)
    if event.domain == "run":
        for name, total in nanoseconds.most_common():
            print(f"{name:<20}{total / 1e6:10.1f} ms")
        nanoseconds.clear()


if __name__ == "__main__":
    with orch.subscribe(on_event, domains={"run", "compile", "launch", "transfer"}):
        orch.submit(sys.argv[1])
