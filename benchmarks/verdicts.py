"""How often `orch diagnose` is right on seeded clusters, with and without planted faults.

ORCH_NCCL_TESTS_SAMPLES=DIR python -m benchmarks.verdicts [FIRST_SEED [COUNT]]

The diagnosis was developed against seeds under 1,002,000. The default ones had no part in that.
It exits with 1 if a target is missed.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.real_clusters import healthy_readings, import_clusters
from tests.support.seeded_clusters import (
    FAULTS,
    Noise,
    diagnose,
    diagnose_through_logs,
    make_cluster,
    plain_names,
    score,
)

FIRST_SEED, COUNT = 2_000_000, 2000
THROUGH_LOGS, MOST_JOBS_THROUGH_LOGS = 50, 300
VERDICTS = ("healthy", "unclear", "faulty")


def agreement_with_the_commands(noise: Noise, seeds: range) -> tuple[int, int]:
    """The rest of the benchmark skips the importer and the database, so some small clusters go through them too."""
    agreed = tried = 0
    for cluster in (make_cluster(noise, seed) for seed in seeds):
        if cluster.dating != "by run" and len(cluster.jobs) <= MOST_JOBS_THROUGH_LOGS:
            names = plain_names(cluster)
            with TemporaryDirectory() as folder:
                agreed += diagnose_through_logs(cluster, names, Path(folder)) == diagnose(cluster, names)
            if (tried := tried + 1) == THROUGH_LOGS:
                break
    return agreed, tried


def main(first: int = FIRST_SEED, count: int = COUNT) -> int:
    with TemporaryDirectory() as folder:
        noise = Noise(healthy_readings(import_clusters(Path(folder), "healthy")))
    counts = score(noise, seeds := range(first, first + count))
    for kind in ("faultless", "planted"):
        print(f"{kind}: " + ", ".join(f"{counts[kind, verdict]} {verdict}" for verdict in VERDICTS))
    for fault in (fault for fault in FAULTS if counts["can be isolated", fault]):
        print(f"  {fault}: {counts['named exactly', fault]} of {counts['can be isolated', fault]} named exactly")
    named, isolable = (sum(counts[what, fault] for fault in FAULTS) for what in ("named exactly", "can be isolated"))
    accused = counts["faultless", "faulty"] / sum(counts["faultless", verdict] for verdict in VERDICTS)
    agreed, tried = agreement_with_the_commands(noise, seeds)
    print(f"faultless, with a suspect: {accused:.2%}")
    print(f"named exactly, of those that pair tests can isolate: {named} of {isolable}, {named / isolable:.1%}")
    for what in ("planted, with a sound node named", "changed by renaming"):
        print(f"{what}: {counts[what]}")
    print(f"the same through logs and the commands: {agreed} of {tried}")
    is_wrong = counts["planted", "healthy"] or counts["changed by renaming"] or agreed < tried
    return int(bool(is_wrong or accused > 0.005 or named < 0.95 * isolable))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
