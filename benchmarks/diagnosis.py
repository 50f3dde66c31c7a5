"""The time and memory of `orch diagnose` on 128 nodes, and how often it names a fault that is planted in real noise.

ORCH_NCCL_TESTS_SAMPLES=DIR python -m benchmarks.diagnosis
"""

import json
import os
import random
import subprocess
import time
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.commands import command
from tests.support.logs import SAMPLES, pair_log
from tests.support.planted_faults import FAULTS, healthy_readings, import_clusters, share_named_exactly

NODES, TRIALS = 128, 500
SIZES = [1 << power for power in range(8, 35)]


def measured(*arguments: object) -> str:
    started = time.perf_counter()
    with subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        printed = process.stdout.read() if process.stdout else ""
        usage = os.wait4(process.pid, 0)[2]
    print(f"{' '.join(map(str, arguments[:2]))}: {time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1e3:.0f} MB")
    return printed


def large_cluster(folder: Path) -> None:
    chance, hosts = random.Random(0), [f"node{number:03}" for number in range(NODES)]
    node, *link = chance.sample(hosts, 3)
    (logs := folder / "large").mkdir()
    for pair in combinations(hosts, 2):
        speed = chance.uniform(0.97, 1.03) * (0.7 if node in pair or set(link) == set(pair) else 1)
        (logs / "-".join(pair)).write_text(pair_log(pair, 8, speed, sizes=SIZES))
    db = ("--db", folder / "large.db")
    measured("import", "nccl-tests", logs, *db)
    suspects = json.loads(measured("diagnose", "--json", *db))["suspects"]
    measured("diagnose", "-o", folder / "map.html", *db)
    print(f"planted {node} and {sorted(link)}, and found {[each['hosts'] for each in suspects]}")


def main() -> None:
    with TemporaryDirectory() as folder:
        large_cluster(Path(folder))
        if SAMPLES.is_dir():
            healthy = healthy_readings(import_clusters(Path(folder), "healthy"))
            for fault in FAULTS:
                print(f"{fault}: named exactly in {share_named_exactly(healthy, fault, TRIALS):.1%} of {TRIALS} trials")


if __name__ == "__main__":
    main()
