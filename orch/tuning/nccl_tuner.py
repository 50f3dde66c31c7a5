"""The file of NVIDIA's example tuner plugin. Its first row that matches a call wins."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from orch.phrases import printable
from orch.records import NcclDefaults, Trial
from orch.tuning.results import Tuning, winners

_COLUMNS = "collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks,numPipeOps,regBuff"
_REACH = 2  # a channel count suits only sizes near the one that it was timed at
_LARGEST = 2**64 - 1
_LONGEST_COMMENT = 200  # the plugin reads a longer line as several


class TunedNccl(NamedTuple):
    """In one setting."""

    setting: str
    defaults: NcclDefaults
    tunings: Sequence[Tuning]


def tuner_file(settings: Sequence[TunedNccl]) -> str:
    lines = [f"# {_COLUMNS}"]
    for tuned in settings:
        shape = f"{tuned.defaults.nodes},{tuned.defaults.ranks},-1,-1"
        lines.append(f"# Winners on {printable(tuned.setting)}".encode("ascii", "replace").decode()[:_LONGEST_COMMENT])
        lines += (f"{row},{shape}" for tuning in tuned.tunings for row in _winner_rows(tuning))
        lines.append("# NCCL's own choices there. The plugin gives one channel to a call that no row matches.")
        lines += (f"{row},{shape}" for row in _neutral_rows(tuned.defaults))
    return "\n".join(lines) + "\n"


def nccl_winners(tuning: Tuning) -> list[Trial]:
    """Among NCCL's candidates alone, in the data type that was tuned last."""
    trials = [trial for trial in tuning.trials if trial.is_nccl]
    return winners(trial for trial in trials if trial.dtype == trials[0].dtype)


def _winner_rows(tuning: Tuning) -> Iterator[str]:
    by_size = nccl_winners(tuning)
    for trial in by_size:
        choice = tuning.plan(trial.plan_digest).nccl
        if trial.chosen and choice and choice.algorithm and choice.protocol:
            size = trial.size_bytes
            halfway = [int((size * other.size_bytes) ** 0.5) for other in by_size if other is not trial]
            first = max([size // _REACH, *(edge for edge in halfway if edge < size)]) + 1
            last = min([size * _REACH, *(edge for edge in halfway if edge >= size)])
            yield _row(tuning.collective, first, last, choice.algorithm, choice.protocol, choice.channels or 0)


def _neutral_rows(defaults: NcclDefaults) -> Iterator[str]:
    """A row always forces its pair, and 0 channels leaves their number to NCCL."""
    for collective, grouped in groupby(defaults.choices, lambda row: row.collective):
        rows = list(grouped)
        for row, end in zip(rows, [*(each.from_bytes for each in rows[1:]), _LARGEST + 1], strict=True):
            yield _row(collective, row.from_bytes, end - 1, row.algorithm, row.protocol, 0)


def _row(collective: str, first: int, last: int, algorithm: str, protocol: str, channels: int) -> str:
    spelt = re.sub(r"^(CollNet|NVLS)(?=.)", r"\1_", algorithm)
    return f"{collective},{first},{last},{spelt.lower()},{protocol.lower()},{channels}"
