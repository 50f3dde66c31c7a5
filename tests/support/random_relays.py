"""Writes small plans for three and four ranks, which pass data on through each other's scratch.

Ops are written in one global order. Each order that they rely on is then made in a random way, often through a third
rank, and is sometimes too weak or left out. Whether a plan is sound is left to the judge.
"""

from collections import defaultdict
from itertools import count
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from orch.plans.ir import Pipeline, Post, Take, simple_ops
from tests.support.notation import plan_by_rank, reread
from tests.support.random_plans import slip
from tests.support.random_programs import RandomProgram

SLOTS = 3  # of plain scratch on a rank: so few that different ranks store to the same one


class Cell(NamedTuple):
    rank: int
    buffer: str
    chunk: int = 0

    def __str__(self):
        return f"r{self.rank}.{self.buffer}[{self.chunk}]"


class Access(NamedTuple):
    track: tuple  # a rank and one of its blocks
    cell: Cell
    stores: bool
    time: int


class Relay:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.ranks, self.blocks = random.choice([3, 3, 4]), random.choice([1, 1, 2])
        self.ways = random.choice(
            [["put"], ["put", "get"], ["packet"], ["put", "packet"], ["put", "get", "packet", "port"]]
        )
        # How often data is announced only weakly, and how often a start or an end of a launch is awaited.
        self.weak_for_data = random.choice([0, 0, 0, 0.3])
        self.care_at_start, self.care_at_end = (random.choice([1, 1, 1, 0.8, 0]) for _ in range(2))
        self.ops, self.accesses, self.links = defaultdict(list), [], defaultdict(dict)
        self.known = defaultdict(set)  # for each track, the accesses that are over, and the ranks that have started
        self.busy, self.packet_slots = set(), [SLOTS] * self.ranks

    def track(self, rank):
        return rank, self.random.randrange(self.blocks)

    def free_slot(self, rank):
        free = [cell for chunk in range(SLOTS) if (cell := Cell(rank, "s", chunk)) not in self.busy]
        return self.random.choice(free[:2])

    def packet_slot(self, rank):
        self.packet_slots[rank] += 1
        return Cell(rank, "s*", self.packet_slots[rank] - 1)

    def link(self, sender, receiver, purpose="signals"):
        numbers = self.links[sender[0], receiver[0]]
        return numbers.setdefault((sender, receiver, purpose), len(numbers))

    def learn(self, sender, receiver):
        self.known[receiver] |= self.known[sender] | {sender[0]}

    def order(self, sender, receiver, weakly):
        """Makes the receiver wait for all that the sender has done so far."""
        random = self.random
        if random.random() < 0.2 and (third := self.track(random.randrange(self.ranks))) not in (sender, receiver):
            self.order(sender, third, weakly and random.random() < 0.7)
            self.order(third, receiver, weakly and random.random() < 0.7)
            return
        if sender[0] == receiver[0]:
            self.ops[sender].append(f"sem_release {sender[1]}")
            self.ops[receiver].append(f"sem_acquire {sender[1]}")
        elif weakly and "packet" in self.ways and random.random() < 0.4:
            slot = self.packet_slot(receiver[0])
            self.ops[sender].append(f"ppkt i[0] -> {slot}")
            self.ops[receiver].append(f"upkt {slot} -> {self.packet_slot(receiver[0])._replace(buffer='s')}")
        else:
            link, relaxed = self.link(sender, receiver), "rlx" if weakly else ""
            self.ops[sender].append(f"{relaxed}signal r{receiver[0]} #{link}")
            self.ops[receiver].append(f"{relaxed}wait r{sender[0]} #{link}")
        self.learn(sender, receiver)

    def add(self, track, name, sources, destinations, suffix=""):
        random = self.random
        touched = [(cell, False) for cell in sources] + [(cell, True) for cell in destinations]
        touched = [(cell, stores) for cell, stores in touched if cell.buffer != "s*"]
        for cell, stores in touched:
            for earlier in reversed(self.accesses):
                conflicts = earlier.cell == cell and (stores or earlier.stores)
                if conflicts and earlier not in self.known[track] and random.random() < 0.99:
                    self.order(earlier.track, track, random.random() < (self.weak_for_data if earlier.stores else 0.7))
            if cell.rank not in {track[0], *self.known[track]} and random.random() < self.care_at_start:
                self.order(self.track(cell.rank), track, True)
        self.ops[track].append(f"{name} {' + '.join(map(str, sources))} -> {' '.join(map(str, destinations))} {suffix}")
        made = [Access(track, cell, stores, len(self.accesses)) for cell, stores in touched]
        self.accesses += made
        self.known[track].update(made)

    def carry(self, source, destination):
        sender, receiver = self.track(source.rank), self.track(destination.rank)
        way = self.random.choice(self.ways)
        if source.rank == destination.rank:
            self.add(sender, "copy", [source], [destination])
        elif way == "packet":
            self.add(sender, "ppkt", [source], [slot := self.packet_slot(destination.rank)])
            if self.random.random() < self.weak_for_data:
                self.learn(sender, receiver)
            self.add(receiver, "upkt", [slot], [destination])
        elif way == "port":
            link = self.link(sender, receiver, "port")
            self.add(sender, self.random.choice(["pws", "pwsf", "pwsf"]), [source], [destination], f"#{link}")
            self.ops[receiver].append(f"wait port r{source.rank} #{link}")
            self.learn(sender, receiver)
        else:
            self.add(sender if way == "put" else receiver, way, [source], [destination])
        self.busy.discard(source)

    def moved_to(self, source, rank):
        self.busy.add(slot := self.free_slot(rank))
        self.carry(source, slot)
        return slot

    def deliver(self, source, destination):
        for _ in range(self.random.choice([0, 1, 1, 2])):
            source = self.moved_to(source, self.random.choice([destination.rank, self.random.randrange(self.ranks)]))
        self.carry(source, destination)

    def store_for_nothing(self):
        """Nothing reads it, so only a later store to the same place can show when it lands."""
        sender, owner = self.random.sample(range(self.ranks), 2)
        self.add(self.track(sender), "put", [Cell(sender, "i")], [self.free_slot(owner)])

    def sendrecv(self):
        for rank in self.random.sample(range(self.ranks), self.ranks):
            self.deliver(Cell(rank, "i"), Cell((rank + 1) % self.ranks, "o"))

    def allreduce(self):
        first, *others = self.random.sample(range(self.ranks), self.ranks)
        total = Cell(first, "i")
        for rank in others:
            pulls = "get" in self.ways and self.random.random() < 0.5
            addend = total if pulls else self.moved_to(total, rank)
            total = Cell(rank, "o") if rank == others[-1] else self.free_slot(rank)
            self.add(self.track(rank), "rre" if pulls else "re", [Cell(rank, "i"), addend], [total])
            self.busy = self.busy - {addend} | {total}
        holders = [total]
        for rank in [first, *others[:-1]]:
            self.deliver(self.random.choice(holders), Cell(rank, "o"))
            holders.append(Cell(rank, "o"))

    def finish(self):
        """A rank may wait until its peers have stopped using its memory."""
        for access in reversed(self.accesses):
            owner = access.cell.rank
            is_known = any(access in self.known[owner, block] for block in range(self.blocks))
            if not is_known and self.random.random() < self.care_at_end:
                is_result = access.stores and access.cell.buffer == "o"
                weakly = self.random.random() < (self.weak_for_data if is_result else 0.7)
                self.order(access.track, self.track(owner), weakly)


def random_relay(seed):
    relay = Relay(seed)
    random, write = relay.random, relay.random.choice([relay.sendrecv, relay.allreduce])
    if random.random() < 0.3:
        relay.store_for_nothing()
    write()
    for _ in range(random.choice([0, 1, 1, 2])):
        relay.store_for_nothing()
    relay.finish()
    ranks = [[relay.ops[rank, block] for block in range(relay.blocks)] for rank in range(relay.ranks)]
    if random.random() < 0.25:
        slip(random, random.choice(ranks))
    between_ops = random.choice(["; ", "; nop; "])
    texts = [[between_ops.join(block) for block in blocks if block] for blocks in ranks]
    options = {"scratch": max(relay.packet_slots), "semaphores": [0, 0], "double_scratch": random.random() < 0.4}
    return plan_by_rank(write.__name__, texts, name=f"relay {seed}", inplace=False, protocol="LL", **options)


def weakened_program(seed):
    """The builder's plan of a random program, with its lanes and pipelines, and with some links relaxed or left out."""
    random = Random(seed)
    programs = (RandomProgram(random.getrandbits(32), then_right=True, calls=4) for _ in count())
    plan = next(program for program in programs if program.ranks in (3, 4)).plan()
    links = sorted(
        {end for block in plan.blocks for op in simple_ops(block.ops) if type(op) is Post for end in op.counters}
    )
    dropped = random.sample(links, min(len(links), random.choice([0, 1, 1, 2])))
    relaxed_ranks = random.sample(range(plan.ranks), random.choice([0, 1, plan.ranks]))

    def weakened(ops):
        for op in ops:
            if type(op) is Pipeline:
                yield replace(op, ops=tuple(weakened(op.ops)))
            elif type(op) not in (Post, Take):
                yield op
            elif counters := tuple(end for end in op.counters if end not in dropped):
                relaxes = op.name == "signal" and op.site.rank in relaxed_ranks
                yield replace(op, name="rlxsignal" if relaxes else op.name, counters=counters)

    return reread(replace(plan, blocks=tuple(replace(block, ops=tuple(weakened(block.ops))) for block in plan.blocks)))
