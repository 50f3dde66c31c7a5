"""A seeded simulation of `diagnose`, on the noise of a real cluster that has no fault."""

import random
import subprocess
from collections import defaultdict

from orch.analysis.diagnosis.blame import blame
from orch.analysis.diagnosis.evidence import weigh
from orch.db.database import Database
from orch.db.filters import Filters
from orch.db.history import select_ids
from orch.db.readings import readings
from tests.support.commands import cli
from tests.support.logs import SAMPLES

FAULTS = ("none", "node", "two nodes", "link")
SPEED = 0.7


def import_clusters(folder, *names):
    """Into a database in the folder, each under its name as a tag."""
    subprocess.run(["tar", "-xf", SAMPLES / "pairs.tar.xz", "-C", folder], check=True)
    for name in names:
        cli("import", "nccl-tests", folder / name, "--tag", name, "--db", folder / "pairs.db")
    return folder / "pairs.db"


def healthy_readings(db):
    return list(readings(database := Database(db), select_ids(database, Filters(tag="healthy"), None)))


def share_named_exactly(healthy, fault, trials, seed=0):
    """Each trial deals every test's sweeps out to the pairs anew, and slows the fault at one width or at all."""
    chance, by_test, right = random.Random(seed), defaultdict(list), 0
    for reading in healthy:
        by_test[reading.plan, reading.ranks].append(reading)
    hosts = sorted({host for reading in healthy for host in reading.hosts})
    for _ in range(trials):
        a, b = sorted(chance.sample(hosts, 2))
        planted = {"none": set(), "node": {(a,)}, "two nodes": {(a,), (b,)}, "link": {(a, b)}}[fault]
        ranks, dealt = chance.choice([None, chance.choice(healthy).ranks]), []
        for like in by_test.values():
            for reading, donor in zip(like, chance.choices(like, k=len(like)), strict=True):
                is_hit = ranks in (None, reading.ranks) and any(set(each) <= set(reading.hosts) for each in planted)
                times = {cell: time / SPEED for cell, time in donor.times.items()} if is_hit else donor.times
                dealt.append(reading._replace(times=times))
        right += blame(list(weigh(dealt, None))).by_culprit.keys() == planted
    return right / trials
