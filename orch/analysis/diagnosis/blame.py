"""Finds the fewest nodes and links that explain what is bad now.

The steps go from the plainest evidence to the weakest, and each sees only the bad runs that no earlier one explained.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from orch.analysis.diagnosis import recovery
from orch.analysis.diagnosis.divides import Divide, find_divide
from orch.analysis.diagnosis.evidence import Evidence, Hosts, by_host, common_hosts, grouped
from orch.analysis.diagnosis.links import bad_by_themselves
from orch.analysis.diagnosis.nodes import Background, nodes_that_stand_out
from orch.analysis.diagnosis.speeds import FEWEST_TO_COMPARE, upper_quartile


class Blame(NamedTuple):
    by_culprit: dict[Hosts, list[Evidence]]  # one host is a node, and two are a link
    divides: list[Divide]
    everywhere: list[list[Evidence]]  # for each test that is bad wherever it ran, its runs
    unexplained: list[Evidence]
    standing: list[Evidence]  # what no newer run has replaced


def blame(evidence: Sequence[Evidence]) -> Blame:
    """Takes evidence that is in order of time."""
    return _Inquiry(evidence).conclude()


class _Inquiry:
    def __init__(self, evidence: Sequence[Evidence]) -> None:
        self._evidence = [each for each in evidence if each.outcome != "void"]
        self._on_host = by_host(self._evidence)
        self._answers = recovery.answers(self._evidence)
        self._newest_passes = recovery.newest_passes(self._evidence)
        self._trusts_one_run = not recovery.has_one_off_slow_runs(self._evidence, self._answers)
        self._general = {each.run_id for runs in self._bad_wherever_they_ran() for each in runs}
        self._background = Background(self._usable(lambda each: len(each.hosts) == 2))
        self._explained: set[int] = set()
        self._outdated: set[int] = set()  # by the recovery of a culprit
        self._culprits: dict[Hosts, dict[int, Evidence]] = {}
        self._divides: list[Divide] = []

    def conclude(self) -> Blame:
        self._accuse({host: shown for (host,), shown in self._bad_by_themselves(1).items()})
        self._look_at_pairs()
        self._look_at_wide_jobs()
        self._let_a_crowd_go()
        return self._sum_up()

    def _look_at_pairs(self) -> None:
        """Looks for groups, then nodes, and then links."""
        for window in self._windows(lambda each: len(each.hosts) == 2):
            for runs in grouped(self._left_of(window), lambda each: each.test).values():
                if divide := find_divide(runs):
                    self._take_up(divide)
            self._accuse_those_that_stand_out(window)
        for link, shown in self._bad_by_themselves(2).items():
            self._culprits[link] = {each.run_id: each for each in shown}
            self._explained.update(e.run_id for e in self._on_host[link[0]] if e.is_bad and link[1] in e.hosts)

    def _look_at_wide_jobs(self) -> None:
        """A job on both ends of a bad pair says nothing against either end, whether or not the link was named."""
        pairs = (each for each in self._left_of(self._evidence) if len(each.hosts) == 2)
        bad_pairs = {each.hosts for each in pairs if each.is_bad and self._stands(each)}
        for window in self._windows(lambda each: len(each.hosts) > 2 and not _has_any_of(each, bad_pairs)):
            self._accuse_those_that_stand_out(window)

    def _let_a_crowd_go(self) -> None:
        """If most nodes have been named, one step after another, then what they were held against is no standard."""
        if 2 * sum(len(culprit) == 1 for culprit in self._culprits) > len(self._on_host):
            self._explained.difference_update(*self._culprits.values())
            self._culprits.clear()

    def _stands(self, run: Evidence) -> bool:
        if run.is_bad:
            return run.run_id not in self._answers and run.run_id not in self._outdated
        return run.run_id in self._newest_passes

    def _counts_against_a_node(self, run: Evidence) -> bool:
        """A node that fails now and then would pass some of a survey's repeats, so those do not make up for it."""
        if self._stands(run):
            return True
        answer = self._answers.get(run.run_id)
        is_in_one_survey = bool(answer and run.reading.survey and answer.round == run.round)
        return run.outcome == "failed" and is_in_one_survey and run.run_id not in self._outdated

    def _left_of(self, runs: Iterable[Evidence]) -> list[Evidence]:
        return [each for each in runs if each.run_id not in self._explained]

    def _bad_wherever_they_ran(self) -> Iterator[list[Evidence]]:
        """Yields the runs of each test that never passed, or that passed nowhere in some round."""
        for runs in grouped(self._evidence, lambda each: each.test).values():
            if all(each.outcome == "failed" for each in runs):
                yield runs
                continue
            for own in grouped(runs, lambda each: each.round).values():
                if all(each.is_bad for each in own) and len({each.hosts for each in own}) >= FEWEST_TO_COMPARE:
                    is_one_node_with_its_partners = len(own[0].hosts) == 2 and common_hosts(own)
                    if not is_one_node_with_its_partners:
                        yield own

    def _usable(self, is_wanted: Callable[[Evidence], bool]) -> list[Evidence]:
        """Where a test is slow everywhere, its runs are held against each other, so that a far slower node shows."""
        wanted = [each for each in self._evidence if each.can_blame and is_wanted(each)]
        slumps = grouped((e for e in wanted if e.run_id in self._general and e.speed), lambda e: (e.test, e.round))
        levels = {key: upper_quartile([each.speed or 0 for each in runs]) for key, runs in slumps.items()}
        usable = []
        for each in wanted:
            if each.run_id not in self._general:
                usable.append(each)
            elif each.speed:
                is_slower = each.speed < each.least_speed * levels[each.test, each.round]
                usable.append(each if is_slower else each._replace(outcome="normal"))
        return usable

    def _is_current(self, run: Evidence, stands: Callable[[Evidence], bool]) -> bool:
        """A slow run that `_usable` has turned into a normal one stands for as long as it would have otherwise."""
        return run.run_id not in self._answers if run.run_id in self._general and not run.is_bad else stands(run)

    def _bad_by_themselves(self, nodes: int) -> dict[Hosts, list[Evidence]]:
        usable = self._usable(lambda each: len(each.hosts) == nodes)
        history = [each for each in usable if each.run_id not in self._explained or each.run_id in self._outdated]
        standing = [each for each in self._left_of(usable) if self._is_current(each, self._stands)]
        return bad_by_themselves(standing, history, self._trusts_one_run)

    def _windows(self, is_wanted: Callable[[Evidence], bool]) -> Iterator[list[Evidence]]:
        """Yields periods in which to look for culprits, since nobody knows when a fault began.

        First comes what stands of all the rounds, of the newest half, and so on. Then comes each round as it was at
        the time, to find faults that were mended before all their runs could be repeated.
        """
        rounds = list(grouped(self._usable(is_wanted), lambda each: each.round).values())
        current = [[each for each in runs if self._is_current(each, self._counts_against_a_node)] for runs in rounds]

        def is_open(runs: Iterable[Evidence]) -> bool:
            return any(each.is_bad for each in self._left_of(runs))

        count = len(rounds)
        while count > 1:
            if is_open(window := [each for runs in current[-count:] for each in runs]):
                yield window
            count = (count + 1) // 2
        for runs, standing in zip(reversed(rounds), reversed(current), strict=True):
            if is_open(standing):
                ids = {each.run_id for each in standing}
                yield [each for each in runs if each.run_id in ids or not self._was_answered_at_once(each)]

    def _was_answered_at_once(self, run: Evidence) -> bool:
        return run.run_id in self._answers and self._answers[run.run_id].round == run.round

    def _accuse_those_that_stand_out(self, window: Sequence[Evidence]) -> None:
        found: dict[str, dict[int, Evidence]] = defaultdict(dict)
        for host, shown in nodes_that_stand_out(self._left_of(window), self._background):
            found[host] |= {each.run_id: each for each in shown}
        self._accuse({host: sorted(shown.values(), key=_in_order) for host, shown in found.items()})

    def _accuse(self, accused: Mapping[str, Sequence[Evidence]]) -> None:
        """Weighs all the accusations before it acts on any, so that their order does not matter."""
        rulings = {host: self._rule_on(host, shown, accused.keys() - {host}) for host, shown in accused.items()}
        for host, (charged, outdated) in rulings.items():
            if charged:
                self._culprits.setdefault((host,), {}).update({each.run_id: each for each in charged})
            self._explained.update(each.run_id for each in charged)
            self._outdate(outdated)

    def _rule_on(self, host: str, shown: Sequence[Evidence], others: Set[str]) -> tuple[list[Evidence], list[Evidence]]:
        """Returns the runs to lay at a node's door if it is still bad, and those to forget if it has recovered."""
        mine = self._culprits.get((host,), {})
        own = [each for each in self._on_host[host] if each.run_id not in self._explained or each.run_id in mine]
        # With other numbers of GPUs a node may be sound, and its bad pairs may be links. Not so if it is bad alone.
        is_bad_alone, widths = len(shown[0].hosts) == 1, {each.test.width for each in shown}
        spoilt = [e for e in own if e.is_bad and (is_bad_alone or e.test.width in widths or len(e.hosts) > 2)]
        cleared_in = recovery.round_of_recovery(shown, [each for each in own if others.isdisjoint(each.hosts)])
        if cleared_in is not None:
            return [], [each for each in spoilt if each.round < cleared_in and each.run_id not in mine]
        if not is_bad_alone and self._is_more_like_a_link(shown, own):
            return [], []
        ids = {each.run_id for each in shown}
        its_own = [e for e in spoilt if e.run_id in ids or e.run_id not in self._general or len(e.hosts) > 2]
        return list(filter(self._counts_against_a_node, its_own)), []

    def _is_more_like_a_link(self, shown: Sequence[Evidence], own: Sequence[Evidence]) -> bool:
        """It is if the evidence that stands is of one partner, or of one bad partner and a mishap with another."""
        sets = {each.hosts for each in shown if self._counts_against_a_node(each)}
        bad = Counter(
            each.hosts for each in own if each.outcome == "failed" and each.hosts in sets and self._stands(each)
        )
        return len(sets) < 2 or (len(sets) == len(bad) == 2 and min(bad.values()) == 1 and max(bad.values()) > 2)

    def _outdate(self, runs: Iterable[Evidence]) -> None:
        ids = {each.run_id for each in runs}
        self._outdated |= ids
        self._explained |= ids

    def _take_up(self, divide: Divide) -> None:
        crossing = [each for each in self._left_of(self._evidence) if divide.is_crossed_by(each.hosts)]
        wide = [each for each in crossing if each.is_bad and len(each.hosts) > 2]
        if (cleared_in := recovery.round_of_recovery(divide.across, crossing)) is not None:
            self._outdate(each for each in (*divide.across, *wide) if each.round < cleared_in)
            return
        self._explained.update(each.run_id for each in (*divide.across, *wide))
        if standing := list(filter(self._stands, divide.across)):
            self._divides.append(divide._replace(across=standing))

    def _sum_up(self) -> Blame:
        last_passes = {
            host: {each.test: each for each in own if not each.is_bad}.values() for host, own in self._on_host.items()
        }

        def is_current(run: Evidence) -> bool:
            """What points at no node or pair is let go once its hosts have passed again."""
            is_vague = len(run.hosts) > 2 or run.run_id in self._general or not run.can_blame
            return self._stands(run) and not (run.is_bad and is_vague and recovery.has_lapsed(run, last_passes))

        standing = list(filter(is_current, self._evidence))
        left = [each for each in self._left_of(standing) if each.is_bad]
        general = grouped((each for each in left if each.run_id in self._general), lambda each: each.test).values()
        everywhere = [runs for runs in general if len({each.hosts for each in runs}) > 1]
        told = {each.run_id for runs in everywhere for each in runs}
        return Blame(
            {culprit: sorted(shown.values(), key=_in_order) for culprit, shown in self._culprits.items()},
            self._divides,
            everywhere,
            [each for each in left if each.run_id not in told],
            standing,
        )


def _has_any_of(run: Evidence, pairs: Iterable[Hosts]) -> bool:
    return any(map(set(run.hosts).issuperset, pairs))


def _in_order(run: Evidence) -> tuple[int, int]:
    return run.round, run.run_id
