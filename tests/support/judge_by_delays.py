"""Runs the judge's machine where there are too many orders to try: on more ranks, and for more launches in a row.

It follows one random order. Before each piece of work, it also tries holding that work back while all else runs as far
as it can, into later launches too. Two accesses that nothing orders then meet, whichever of them comes first. So this
finds all that trying every order does, unless blocks compete for a counter or a port.

It also lets stores land late, as on a GPU: the block goes on, up to its next fence, while they are still on their way.
"""

from random import Random
from typing import NamedTuple

from tests.support.judge import FENCE, Fault, Machine, clash, first_fault


def fault_by_delays(plan, units_of_launches, entry_barrier=True, exit_barrier=True, unfenced=(), seed=0):
    """What some delay does wrong in launches with these units of 16 bytes in a chunk, or None."""
    machine = Machine(plan, units_of_launches, entry_barrier, exit_barrier, unfenced)
    return first_fault(machine, Explorer(machine, Random(seed)).explore)


class Held(NamedTuple):
    """Accesses that have not happened yet."""

    actor: object
    number: int  # of their work
    reads: set
    stores: dict
    is_issued: bool = False  # its block has gone on, and only these stores are still on their way


class Explorer:
    def __init__(self, machine, random):
        self.machine, self.random = machine, random

    def explore(self, state):
        self.actors = [*range(len(self.machine.threads)), *state.queues]
        self.run(state, None)
        if any(self.machine.next_step(state, actor) for actor in self.actors):
            raise Fault("deadlock")

    def run(self, state, held):
        """Goes on until nothing can."""
        progress = True
        while progress:
            progress = False
            for actor in self.random.sample(self.actors, len(self.actors)):
                while self.take_step(state, actor, held):
                    progress = True
                    if self.machine.contested:  # any actor may win the next turn
                        break

    def take_step(self, state, actor, held):
        step = self.machine.next_step(state, actor)
        if not step or (step == FENCE and held and held.actor == actor):
            return False
        if step[0] != "work" or not step[1]:
            return state.perform(actor, step)
        for number in state.unfinished.get(actor, step[1]):
            work = self.machine.works[number]
            if (held and held.number == number) or any(state.memory[cell][1] != work.launch for cell in work.awaited):
                continue
            reads, stores = self.machine.effect(state.memory, work)
            if held is None:
                self.delay(state, step, Held(actor, number, reads, stores))
            elif not self.may_overtake(state, actor, reads, stores, held):
                continue
            state.finish_work(actor, step, number, stores)
            return True
        return False

    def may_overtake(self, state, actor, reads, stores, held):
        """Raises if the work races with what is held."""
        if actor == held.actor and held.is_issued and not held.stores.keys().isdisjoint({*reads, *stores}):
            return False  # a block sees its own stores in order
        one, other = (held.reads, held.stores), (reads, stores)
        if clash(state.memory, one, other) or clash(state.memory, other, one):
            raise Fault("race with a store that lands late" if held.is_issued else "race")
        # The same store by another would hide from a reader that this one has not come.
        return all(state.memory[cell] == value for cell, value in stores.items() if cell in held.stores)

    def delay(self, state, step, held):
        self.run(state := state.copy(), held)
        if held.actor not in range(len(self.machine.plan.blocks)):
            return
        packets = {cell: value for cell, value in held.stores.items() if cell in self.machine.packet_cells}
        plain = {cell: value for cell, value in held.stores.items() if cell not in packets}
        # Either kind of store can overtake the other, but for a fence between the plain stores and the packets.
        plain_late = held.stores if self.machine.works[held.number].fenced else plain
        for late in filter(None, (packets, plain and plain_late)):
            on_time = {cell: value for cell, value in held.stores.items() if cell not in late}
            (after := state.copy()).finish_work(held.actor, step, held.number, on_time)
            self.run(after, held._replace(reads=set(), stores=late, is_issued=True))
