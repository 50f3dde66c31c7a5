"""Says what the blame comes to, in words, and how to test it again."""

import math
import shlex
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from orch.analysis.diagnosis.blame import Blame, blame, grouped
from orch.analysis.diagnosis.evidence import FEWEST_TO_COMPARE, Evidence, Hosts, weigh
from orch.analysis.run_facts import gpu_warnings
from orch.db.database import Database
from orch.db.history import read_runs
from orch.db.readings import readings
from orch.phrases import counted, first_few
from orch.plans.collectives import COLLECTIVES

_MOST_RUNS_READ = 200  # for one suspect's warnings
_MOST_WARNINGS, _MOST_NAMED_RUNS = 5, 12


class Culprit(Struct, frozen=True, kw_only=True):
    kind: Literal["node", "link"]
    hosts: list[str]
    reason: str
    runs: list[int]
    fault: Literal["slow", "failing"]
    speed: float | None  # the median in its worst test, where 1 is normal
    warnings: list[str]
    retest: str  # a command


class ClusterDiagnosis(Struct, frozen=True, kw_only=True):
    verdict: Literal["healthy", "faulty", "unclear"]
    suspects: list[Culprit]
    runs: int
    hosts: list[str]
    unexplained: list[int]  # runs that failed or were slow
    notes: list[str]

    @property
    def headline(self) -> str:
        kinds = [suspect.kind for suspect in self.suspects]
        named = " and ".join(counted(kinds.count(kind), f"suspect {kind}") for kind in dict.fromkeys(kinds))
        return f"{named or 'no suspect'} in {counted(self.runs, 'run')} on {counted(len(self.hosts), 'host')}"


class Examination(NamedTuple):
    diagnosis: ClusterDiagnosis
    evidence: list[Evidence]


def diagnose_runs(database: Database, ids: Sequence[int], tolerance: float | None = None) -> Examination:
    evidence = list(weigh(readings(database, ids), tolerance))
    blamed = blame(evidence)
    on_host: dict[str, list[Evidence]] = {}
    for each in evidence:
        for host in each.hosts:
            on_host.setdefault(host, []).append(each)
    cleared = [host for host in sorted(on_host) if (host,) not in blamed.by_culprit]
    cleared.sort(key=lambda host: sum(each.is_bad for each in on_host[host]))
    suspects = [
        _suspect(database, hosts, shown, [each for each in on_host[hosts[0]] if hosts[-1] in each.hosts], cleared[:2])
        for hosts, shown in blamed.by_culprit.items()
    ]
    suspects.sort(key=lambda each: (each.kind != "node", -len(each.runs), each.speed or 0, each.hosts))
    untried = sum(each.speed is not None and math.isnan(each.speed) for each in evidence)
    is_clear = not blamed.unexplained and not blamed.divides and 2 * untried < len(evidence)
    diagnosis = ClusterDiagnosis(
        verdict="faulty" if suspects else "healthy" if is_clear else "unclear",
        suspects=suspects,
        runs=len(evidence),
        hosts=sorted(on_host),
        unexplained=[each.run_id for each in blamed.unexplained],
        notes=list(_notes(blamed, untried, len(ids) - len(evidence))),
    )
    return Examination(diagnosis, evidence)


def some_runs(ids: Sequence[int]) -> str:
    return first_few(ids, _MOST_NAMED_RUNS)


def _notes(blamed: Blame, untried: int, unusable: int) -> Iterator[str]:
    for sides, across in blamed.divides:
        test, speeds = across[0].test, [each.speed for each in across if each.speed is not None]
        how = f"at {statistics.median(speeds):.0%} of normal" if speeds else "failing"
        yield (
            f"In {test.plan} with {test.breadth}, the nodes fall into {len(sides)} groups, normal within each and "
            f"{how} between them ({counted(len(across), 'run')}). Look at the switches and cabling that part them: "
            f"{' | '.join(' '.join(side) for side in sides)}."
        )
    if unexplained := blamed.unexplained:
        failed = sum(each.speed is None for each in unexplained)
        yield (
            f"No one node or link explains {counted(len(unexplained), 'run')} ({failed} failed, "
            f"{len(unexplained) - failed} slow): {some_runs([each.run_id for each in unexplained])}. It may be noise, "
            "other jobs or the fabric. Run them again."
        )
    if untried:
        yield (
            f"The speed of {counted(untried, 'run')} was not judged: that takes like runs on {FEWEST_TO_COMPARE} "
            "sets of hosts. 'orch survey' makes them."
        )
    if unusable:
        yield f"Left out: {counted(unusable, 'run')} with no hosts, no times or no end."


def _suspect(
    database: Database, hosts: Hosts, shown: Sequence[Evidence], tried: Sequence[Evidence], partners: Sequence[str]
) -> Culprit:
    failed = [each for each in shown if each.speed is None]
    slow = grouped((each for each in shown if each.speed is not None), lambda each: each.test)
    speeds = {test: statistics.median(each.speed or 0 for each in runs) for test, runs in slow.items()}
    reasons = [f"{len(failed)} of its {counted(len(tried), 'run')} failed"] if failed else []
    for test in sorted(speeds, key=speeds.__getitem__):
        among = counted(sum(each.test == test for each in tried), "run")
        where = f"{'alone ' * (test.nodes == 1)}with {test.breadth}"
        reasons.append(f"{speeds[test]:.0%} of normal in {test.plan} {where} ({len(slow[test])} of {among})")
    ids = [each.run_id for each in shown]
    return Culprit(
        kind="node" if len(hosts) == 1 else "link",
        hosts=list(hosts),
        reason="; ".join(reasons),
        runs=ids,
        fault="failing" if 2 * len(failed) >= len(shown) else "slow",
        speed=min(speeds.values(), default=None),
        warnings=_warnings(database, hosts, ids),
        retest=_retest(hosts, shown, [host for host in partners if host not in hosts]),
    )


def _warnings(database: Database, hosts: Hosts, ids: Sequence[int]) -> list[str]:
    runs = read_runs(database, list(reversed(ids[-_MOST_RUNS_READ:])))
    return list(dict.fromkeys(warning for run in runs for warning in gpu_warnings(run, hosts)))[:_MOST_WARNINGS]


def _retest(hosts: Hosts, shown: Sequence[Evidence], partners: Sequence[str]) -> str:
    """With nodes that passed, so that the survey has something to compare with."""
    worst = min(shown, key=lambda each: each.speed or 0).test
    widths = ",".join(map(str, sorted({each.test.width for each in shown if each.test.nodes > 1})))
    words = (
        ["--backend", "cpu"]
        if worst.backend == "cpu"
        else [f"nccl:{worst.collective}"] * (worst.collective in COLLECTIVES)
    )
    words += ["--width", widths] * bool(widths)
    return shlex.join(["orch", "survey", *words, *(word for host in (*hosts, *partners) for word in ("--on", host))])
