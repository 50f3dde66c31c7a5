"""Nights of pair tests, written as logs and imported."""

from itertools import combinations, count

from tests.support.commands import cli
from tests.support.logs import SIZES, pair_log

HOSTS = [f"gpu{number}" for number in range(1, 7)]


def ring(hosts):
    return list(zip(hosts, [*hosts[1:], hosts[0]], strict=True))


class Nights:
    def __init__(self, folder, is_dated=True):
        self._folder, self._is_dated, self._days, self._pids = folder, is_dated, count(1), count(1)

    def add(self, speeds=None, hosts=HOSTS, sets=None, tag="nightly", widths=(2,), more="", **options):
        """`speeds` is by host, or by the hosts that must all take part. Returns the date, as JSON has it."""

        def speed(own):
            keys = ((key,) if isinstance(key, str) else key for key in speeds or {})
            return min(
                (s for key, s in zip(keys, (speeds or {}).values(), strict=True) if set(key) <= set(own)), default=1
            )

        options = {"sizes": SIZES[-2:]} | options
        sets = list(combinations(hosts, 2) if sets is None else sets)
        logs = (pair_log(own, width, speed(own), pid=next(self._pids), **options) for width in widths for own in sets)
        (self._folder / "night.log").write_text("".join(logs) + more)
        date = f"2026-01-{next(self._days):02}T02:00:00Z"
        cli("import", "nccl-tests", self._folder / "night.log", "--tag", tag, *("--date", date) * self._is_dated)
        return date
