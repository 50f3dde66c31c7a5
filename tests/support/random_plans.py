"""Writes tiny two-rank plans from scratch. Each sends data one way by a random protocol, and half then get a slip.

Whether a plan is sound is left to the judge. Ops are in the notation of `notation.py`, and a pipeline is a list.
"""

from itertools import takewhile
from random import Random

from tests.support.notation import plan_by_rank

SCRATCH = 10


class Stream:
    """The blocks that bring one rank's input to its peer's output."""

    def __init__(self, random, collective, chunks):
        self.random, self.collective, self.chunks = random, collective, chunks
        self.sending, self.receiving, self.semaphores, self.bounds = [], [], [0] * 4, None

    def span(self, buffer, first=0, part=None, peer=False):
        """`part` is a chunk of the data, a share of it, or None for all."""
        first, length = (first + part, 1) if isinstance(part, int) else (first, self.chunks)
        return f"{'r{peer}.' * peer}{buffer}[{first}:{first + length}]"

    def move(self, name, source, destination, part=None, suffix=""):
        sides = self.span(*source[:2], part, *source[2:]), self.span(*destination[:2], part, *destination[2:])
        return f"{name} {sides[0]} -> {sides[1]} {part if isinstance(part, str) else ''} {suffix}"

    def finish(self, part=None, buffer="s"):
        """From scratch to the output."""
        if self.collective == "sendrecv":
            return self.move("upkt" if buffer == "s*" else "copy", (buffer, 0), ("o", 0), part)
        return self.move(
            f"{'repkt' if buffer == 's*' else 're'} {self.span('i', 0, part)} +", (buffer, 0), ("o", 0), part
        )

    def halves(self):
        return [0, 1] if self.chunks == 2 and self.random.random() < 0.5 else ["@0/2", "@1/2"]

    def send(self, port, part=None, link=0, source=("i", 0)):
        return self.move("put port" if port else "put", source, ("s", 0, True), part, f"#{link}")

    def greet(self, blocks):
        """The receiver may say that it is ready."""
        relaxed = self.random.choice(["", "rlx"])
        if self.random.random() < 0.6:
            shared = self.random.random() < 0.3
            for number, block in enumerate(blocks):
                link = 4 + number * (not shared)
                block.insert(0, f"{relaxed}wait r{{peer}} #{link}")
                self.receiving[0].insert(0, f"{relaxed}signal r{{peer}} #{link}")

    def simple(self):
        pick = self.random.choice
        port = pick([True, False])
        kind = "port " if port and self.random.random() < 0.8 else ""
        source = pick([("i", 0), ("s", 2)])
        block = [self.move("copy", ("i", 0), source)] if source[0] == "s" else []
        block += [
            self.send(port, source=source),
            *pick([[], ["flush r{peer}"]] if port else [[]]),
            f"signal {kind}r{{peer}}",
        ]
        self.sending = [block]
        if source[0] == "s":  # its source is used again, by this block or another
            reuse = self.move("copy", ("s", 4), source)
            if pick([True, False]):
                block.append(reuse)
            else:
                block.insert(pick([1, len(block), len(block)]), "sem_release 0")
                self.sending.append(["sem_acquire 0", reuse])
                if port and pick([True, False]):
                    self.sending[-1].insert(pick([0, 1]), "flush r{peer}")
        self.receiving = [[f"wait {kind}r{{peer}}", self.finish()]]
        self.greet([block])

    def pull(self):
        self.sending = [["signal r{peer}", *self.random.choice([[], ["wait r{peer} #1"]])]]
        self.receiving = [["wait r{peer}", self.move("get", ("i", 0, True), ("s", 0)), self.finish()]]
        if len(self.sending[0]) > 1:
            self.receiving[0].insert(2, "signal r{peer} #1")

    def several_blocks(self):
        pick = self.random.choice
        port = pick([True, False])
        kind = "port " * port
        join = pick(["own links", "one link", "semaphore", "barrier", "none", "in turn"])
        links = (0, 1) if join == "own links" else (0, 0)
        senders = [[self.send(port, part, link)] for part, link in zip(self.halves(), links, strict=True)]
        self.sending, signal = senders.copy(), f"signal {kind}r{{peer}}"
        waits = [f"wait {kind}r{{peer}} #{link}" for link in links[: 2 if "link" in join else 1]]
        for block, link in zip(senders, links, strict=True):
            block += {"semaphore": ["sem_release 0"], "barrier": ["barrier 0 2"]}.get(
                join, [f"{signal} #{link}"] * ("link" in join)
            )
        if join == "semaphore":
            self.sending.append(["sem_acquire 0", "sem_acquire 0", signal])
        elif join == "in turn":
            senders[0].append("sem_release 0")
            senders[1].insert(pick([0, 1]), "sem_acquire 0")
        if join in ("barrier", "none", "in turn"):
            senders[1].append(signal)
        fork = pick(["none", "none", "semaphore", "barrier", "each waits"])
        parts = self.halves()
        if fork == "none":
            self.receiving = [[*waits, self.finish()]]
        elif fork == "each waits" and len(waits) == 2:
            self.receiving = [[wait, self.finish(part)] for wait, part in zip(waits, parts, strict=True)]
        elif fork == "barrier":
            self.receiving = [[*waits, "barrier 1 2", self.finish(parts[0])], ["barrier 1 2", self.finish(parts[1])]]
        else:
            self.receiving = [
                [*waits, "sem_release 1", "sem_release 1"],
                *(["sem_acquire 1", self.finish(p)] for p in parts),
            ]
        self.greet(senders)

    def packets(self):
        pick = self.random.choice
        parts = pick([[None], self.halves()])
        if pick([True, False]):
            self.sending = [[self.move("ppkt", ("i", 0), ("s*", 0, True), part)] for part in parts]
        else:
            self.sending = [
                [self.move("cpkt", ("i", 0), ("s*", 2), part), self.move("ppkt port", ("s*", 2), ("s*", 0, True), part)]
                for part in parts
            ]
        self.receiving = [[self.finish(part, "s*")] for part in pick([[None], self.halves()])]
        self.greet(self.sending)

    def announced_by_a_packet(self):
        blocks = self.random.choice([1, 2, 3])
        share = f"@{self.random.randrange(blocks)}/{blocks}"
        self.sending = [[self.send(False), f"ppkt i[0] -> r{{peer}}.s*[3] {share}"]]
        self.receiving = [[f"upkt s*[3] -> s[7] {share}", self.finish()]]
        self.bounds = self.random.choice([None, (blocks, None), (2, None)])
        self.greet(self.sending)

    def pipelined(self):
        pick = self.random.choice
        style = pick(["plain", "signals", "semaphore", "fixed waits", "one signal", "twice"])
        port, unit = pick([True, False, False]), pick([16, 16, 32])
        if style == "twice":
            self.chunks, unit = 2, 48 - unit
        kind = "port " * port

        def pipeline(*ops):
            odd = self.random.random()
            return [f"pipeline {48 - unit if odd < 0.06 else unit} {1 if odd > 0.88 else self.chunks}", *ops]

        send, wait = [self.send(port), f"signal {kind}r{{peer}}"], f"wait {kind}r{{peer}}"
        credits = pick([1, 2, 3, 4])
        self.sending, self.receiving = [[pipeline(*send)]], [[pipeline(wait, self.finish())]]
        if style == "signals":
            self.sending = [[pipeline("wait r{peer} #1", *send), *["wait r{peer} #1"] * credits]]
            self.receiving = [[*["signal r{peer} #1"] * credits, pipeline(wait, self.finish(), "signal r{peer} #1")]]
            if pick([True, False]):  # the credits come back only once all has arrived
                self.receiving[0][credits:] = [pipeline(wait, self.finish()), pipeline("signal r{peer} #1")]
        elif style == "semaphore":
            self.semaphores[0] = credits
            stage = pipeline("sem_acquire 0", self.move("copy", ("i", 0), ("s", 2)), "sem_release 1")
            forward = pipeline("sem_acquire 1", self.send(port, source=("s", 2)), send[1], "sem_release 0")
            self.sending = pick([[[stage], [forward]], [[stage, forward]]])
        elif style == "fixed waits":
            self.receiving = [[*[wait] * credits, self.finish()]]
            size = max(1, credits * unit // 16 // self.chunks)
            self.bounds = pick([None, (size, size), (size, size), (size + 1, size + 1)])
        elif style == "one signal":
            self.sending, self.receiving = [[pipeline(send[0]), send[1]]], [[wait, pipeline(self.finish())]]
        elif style == "twice":  # right only if the first pipeline stops at the end of chunk 0
            other = "re o[1] + s[1] -> o[1]" if self.collective == "allreduce" else "copy s[1] -> o[1]"
            first = "re o[0:2] + s[0:2] -> o[0:2]" if self.collective == "allreduce" else "copy s[0:2] -> o[0:2]"
            self.sending = [send]
            self.receiving = [
                ["copy i[0:2] -> o[0:2]", wait, [f"pipeline {unit} 1", first], [f"pipeline {unit} 1", other]]
            ]
        if style != "signals":
            self.greet(self.sending[-1:])
        self.bounds = self.bounds or pick([None, None, None, (1, pick([1, 2, 3, 4])), (pick([2, 3, 4]), None)])

    def crowd(self):
        """Blocks that share two semaphores and a little scratch in any way, ahead of a plain send."""
        random, blocks = self.random, [[] for _ in range(3)]
        self.semaphores[:2] = random.choice([(0, 0), (0, 0), (0, 0), (1, 0)])
        ops = [self.move("copy", ("i", 0), ("s", 2), part) for part in self.halves()]
        for _ in range(random.randint(2, 4)):
            ops += [f"sem_release {(number := random.randrange(2))}", f"sem_acquire {number}"]
        for op in ops:
            random.choice(blocks).append(op)
        random.choice(blocks).extend([self.send(False, source=("s", 2)), "signal r{peer}"])
        self.sending, self.receiving = [block for block in blocks if block], [["wait r{peer}", self.finish()]]

    def stays_at_home(self):
        self.receiving = [[self.move("copy", ("i", 0), ("s", 0)), self.finish()]]

    def way_back(self):
        """The other direction, in few steps, on links and scratch of its own."""
        source, (there, here) = self.span("i"), self.random.choice([("s*", "pkt"), ("s", "")])
        landing = f"{there}[8:{8 + self.chunks}]"
        sending = [f"{'ppkt' if here else 'put'} {source} -> r{{peer}}.{landing}", *["signal r{peer} #7"] * (not here)]
        op = f"re{here} {source} +" if self.collective == "allreduce" else "upkt" if here else "copy"
        return sending, [*["wait r{peer} #7"] * (not here), f"{op} {landing} -> {self.span('o')}"]


PROTOCOLS = {
    Stream.simple: 3,
    Stream.pull: 1,
    Stream.several_blocks: 6,
    Stream.packets: 2,
    Stream.announced_by_a_packet: 1,
    Stream.pipelined: 8,
    Stream.crowd: 2,
    Stream.stays_at_home: 0.4,
}


def slip(random, blocks):
    """Drops, repeats, moves or redirects one op of a rank."""
    lists = [*blocks, *(op for block in blocks for op in block if isinstance(op, list))]
    places = [(ops, at) for ops in lists for at, op in enumerate(ops) if isinstance(op, str) and "pipeline" not in op]
    if not places:
        return
    ops, at = random.choice(places)
    op, kind = ops[at], random.choice(["drop", "repeat", "move", "move", "relink", "off the port"])
    if kind in ("drop", "move"):
        del ops[at]
    if kind in ("repeat", "move"):
        target = random.choice([ops, random.choice(lists)])
        target.insert(random.randint(int(not any(target is block for block in blocks)), len(target)), op)
    elif kind == "relink":
        ops[at] = op.replace("#0", "#1") if "#0" in op else op.replace("#1", "#0").replace("acquire 0", "acquire 1")
    elif kind == "off the port" and "pkt" not in op:
        ops[at] = op.replace("port ", "")


def text_of(block):
    return "; ".join(op if isinstance(op, str) else f"{op[0]} ({'; '.join(op[1:])})" for op in block)


def random_plan(seed):
    random = Random(seed)
    stream = Stream(random, random.choice(["sendrecv", "allreduce"]), random.choice([1, 2]))
    (protocol,) = random.choices(list(PROTOCOLS), list(PROTOCOLS.values()))
    protocol(stream)
    if len(stream.sending) <= 1 and len(stream.receiving) == 1 and (not stream.sending or random.random() < 0.3):
        # Both ranks do both jobs in one block. Greetings and credits go first, or neither could start.
        receiving = stream.receiving[0]
        ahead = list(takewhile(lambda op: isinstance(op, str) and "signal" in op, receiving))
        sending = stream.sending[0] if stream.sending else []
        last = [op for op in sending if op == "wait r{peer} #1"]
        block = [*ahead, *(op for op in sending if op not in last), *receiving[len(ahead) :], *last]
        ranks = [[[op.copy() if isinstance(op, list) else op for op in block]] for _ in range(2)]
    else:
        ranks, (sending, receiving) = [stream.sending, stream.receiving], stream.way_back()
        random.choice(stream.receiving)[:0] = sending
        random.choice(stream.sending).extend(receiving)
    if random.random() < 0.5:
        slip(random, random.choice(ranks))
    for blocks in ranks:
        random.shuffle(blocks)
    header = {"double_scratch": random.random() < 0.6, "protocol": "LL"}
    if stream.bounds:
        least, most = (bound and bound * 16 * stream.chunks for bound in stream.bounds)
        header |= {"min_size": least} | ({"max_size": most} if most else {})
    texts = [list(map(text_of, blocks)) for blocks in ranks]
    options = {"per_part": stream.chunks, "scratch": SCRATCH, "semaphores": stream.semaphores, "inplace": False}
    return plan_by_rank(stream.collective, texts, name=f"seed {seed}", **options, **header)
