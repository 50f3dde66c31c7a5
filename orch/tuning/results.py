"""The results of tuning one collective in one setting: who wins where, and the file that carries them."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterable
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import msgspec

from orch.errors import UsageError
from orch.files import write_file
from orch.plans.formats.document import parse_document, read_file
from orch.plans.formats.loader import parse_plan
from orch.plans.ir import Plan
from orch.records import Trial
from orch.sizes import format_size, parse_size
from orch.tuning.candidates import matches

FILE_FORMAT = 1
REACH = 16  # a result is trusted up to this many times the largest tuned size


class _File(msgspec.Struct):
    orch_tuning: int
    collective: str
    ranks: int
    setting: str
    trials: list[Trial]
    plans: dict[str, dict[str, Any]]


class SizeRange(NamedTuple):
    first: int
    last: int
    winners: list[Trial]  # one candidate, at each tuned size in the range


def winners(trials: Iterable[Trial]) -> list[Trial]:
    """By size. A candidate that was ever wrong never wins, and one that was timed again beats one that was not."""
    trials = list(trials)
    wrong = {(trial.plan_digest, trial.geometry) for trial in trials if trial.status == "wrong"}
    right = [trial for trial in trials if trial.time_us and (trial.plan_digest, trial.geometry) not in wrong]
    right.sort(key=lambda trial: (trial.size_bytes, not trial.chosen, trial.time_us, trial.candidate))
    return [next(group) for _, group in groupby(right, lambda trial: trial.size_bytes)]


def best_trial(trials: Iterable[Trial], size: int, dtype: str | None) -> Trial | None:
    """The winner at the nearest tuned size. One data type is used: this one if it was tuned."""
    trials = list(trials)
    timed = [trial.dtype for trial in trials if trial.time_us]
    dtype = dtype if dtype in timed else min(timed, default=None)
    by_size = winners(trial for trial in trials if trial.dtype == dtype)
    if not by_size or size > REACH * by_size[-1].size_bytes:
        return None
    return next((each.winners[0] for each in _ranges(by_size) if size <= each.last), None)


def _ranges(by_size: list[Trial]) -> list[SizeRange]:
    """Each winner's range reaches halfway to its neighbours, on a logarithmic scale."""
    sizes = [trial.size_bytes for trial in by_size]
    lasts = [math.isqrt(size * following) for size, following in pairwise(sizes)]
    lasts += [REACH * size for size in sizes[-1:]]
    return [
        SizeRange(first + 1, last, [trial]) for first, last, trial in zip([0, *lasts], lasts, by_size, strict=False)
    ]


class Tuning:
    """Its public attributes are `collective`, `ranks`, `setting`, `trials`, `best` and `save`."""

    def __init__(
        self, collective: str, ranks: int, setting: str, trials: list[Trial], source_of: Callable[[str], bytes]
    ) -> None:
        self.collective, self.ranks, self.setting, self.trials = collective, ranks, setting, trials
        self._source_of = source_of
        self.plan: Callable[[str], Plan] = functools.cache(lambda digest: parse_plan(source_of(digest), "a tuned plan"))

    def best(self, size: int | str, dtype: str | None = None, pattern: str | None = None) -> Trial:
        """The winner at the nearest tuned size."""
        allowed = (trial for trial in self.trials if matches(trial.candidate, pattern))
        if trial := best_trial(allowed, parse_size(size), dtype):
            return trial
        raise UsageError(f"No right candidate was timed near {format_size(parse_size(size))}. Tune that size first.")

    def ranges(self, dtype: str) -> list[SizeRange]:
        merged: list[SizeRange] = []
        for each in _ranges(winners(trial for trial in self.trials if trial.dtype == dtype)):
            here = each.winners[0]
            if merged and ((last := merged[-1].winners[0]).plan_digest, last.geometry) == (
                here.plan_digest,
                here.geometry,
            ):
                merged[-1] = SizeRange(merged[-1].first, each.last, merged[-1].winners + each.winners)
            else:
                merged.append(each)
        return merged

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trials and their plans, for `orch.dispatch`."""
        digests = sorted({trial.plan_digest for trial in self.trials if trial.time_us})
        plans = {digest: parse_document(self._source_of(digest), digest) for digest in digests}
        content = _File(FILE_FORMAT, self.collective, self.ranks, self.setting, self.trials, plans)
        write_file(path, json.dumps(msgspec.to_builtins(content)).encode() + b"\n")


def load_tuning(path: str | os.PathLike[str]) -> Tuning:
    data, origin = read_file(path)
    document = parse_document(data, origin)
    advice = "Write it again with 'orch best -o'."
    if document.get("orch_tuning") != FILE_FORMAT:
        raise UsageError(f"{origin} is not a tuning file, or comes from a newer orch. {advice}")
    try:
        content = msgspec.convert(document, _File)
    except msgspec.ValidationError as error:
        raise UsageError(f"{origin}: the tuning file is damaged: {error}. {advice}") from None
    if any(trial.time_us and trial.plan_digest not in content.plans for trial in content.trials):
        raise UsageError(f"{origin}: the tuning file lacks the plan of one of its trials. {advice}")
    return Tuning(
        content.collective,
        content.ranks,
        content.setting,
        content.trials,
        lambda digest: json.dumps(content.plans[digest]).encode(),
    )
