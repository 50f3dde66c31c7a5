"""The time and memory of `orch diagnose` on 128 nodes.

python -m benchmarks.diagnosis
"""

import json
import random
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.process_cost import cost_of_command
from tests.support.logs import pair_log

NODES = 128
SIZES = [1 << power for power in range(8, 35)]


def measured(*arguments: object, status: int = 0) -> bytes:
    cost = cost_of_command(*arguments, status=status)
    print(f"{' '.join(map(str, arguments[:2]))}: {cost.seconds:.1f} s, {cost.peak_bytes / 1e6:.0f} MB")
    return cost.printed


def large_cluster(folder: Path) -> None:
    chance, hosts = random.Random(0), [f"node{number:03}" for number in range(NODES)]
    node, *link = chance.sample(hosts, 3)
    (logs := folder / "large").mkdir()
    for pair in combinations(hosts, 2):
        speed = chance.uniform(0.97, 1.03) * (0.7 if node in pair or set(link) == set(pair) else 1)
        (logs / "-".join(pair)).write_text(pair_log(pair, 8, speed, sizes=SIZES))
    db = ("--db", folder / "large.db")
    measured("import", "nccl-tests", logs, *db)
    suspects = json.loads(measured("diagnose", "--json", *db, status=1))["suspects"]
    measured("metrics", *db)
    measured("diagnose", "-o", folder / "map.html", *db, status=1)
    print(f"planted {node} and {sorted(link)}, and found {[each['hosts'] for each in suspects]}")


def main() -> None:
    with TemporaryDirectory() as folder:
        large_cluster(Path(folder))


if __name__ == "__main__":
    main()
