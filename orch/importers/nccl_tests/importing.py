"""Stores each test of an nccl-tests file as a run."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from orch.db.creation import Imported, NewRun, create_imported
from orch.db.database import Database
from orch.db.values import Subject
from orch.errors import UsageError
from orch.files import read_file
from orch.importers.nccl_tests.inference import SHAPES, fitting
from orch.importers.nccl_tests.json_report import read_json
from orch.importers.nccl_tests.log import read_log
from orch.importers.nccl_tests.printed import ELEMENTS, Device, PrintedTest
from orch.phrases import IMPORTED_NCCL_TESTS, counted, printable
from orch.plans.collectives import collective_name
from orch.records import AgentInfo, Gpu, Result
from orch.settings import Settings
from orch.sizes import MAX_SIZE

MAX_FILE_BYTES = 64 << 20
MAX_TESTS = 10_000
MAX_RANKS = 1 << 17


class Given(NamedTuple):
    """What the user says of tests that do not say it themselves."""

    collective: str | None = None
    ranks: int | None = None

    def checked(self) -> "Given":
        collective = self.collective and collective_name(self.collective).removesuffix("perf")
        if collective is not None and collective not in SHAPES:
            raise UsageError(f"--collective is {self.collective!r}. Use one of {', '.join(SHAPES)}.")
        if self.ranks is not None and not 1 <= self.ranks <= MAX_RANKS:
            raise UsageError(f"--gpus is {self.ranks}. Give a number from 1 to {MAX_RANKS:,}.")
        return Given(collective, self.ranks)


def read_tests(path: str | os.PathLike[str]) -> tuple[list[PrintedTest], str]:
    """The file's tests, and its path as messages give it."""
    data, origin = read_file(path, MAX_FILE_BYTES, "Remove its 'NCCL INFO' lines, or split it.")
    text = data.decode(json.detect_encoding(data), errors="replace")
    tests = read_log(text.splitlines()) or read_json(text, origin)
    if not tests:
        raise UsageError(
            f"{origin}: no nccl-tests output was found in it. Give a log with the table's header, "
            "'# size count type ...', or the JSON that -J writes."
        )
    if len(tests) > MAX_TESTS:
        raise UsageError(f"{origin}: it holds over {MAX_TESTS:,} tests, which is the limit. Split it.")
    return tests, origin


def store_test(
    database: Database, test: PrintedTest, origin: str, given: Given, tags: Sequence[str]
) -> tuple[int, bool]:
    """Returns its run's id, and whether that is new."""
    place = f"{origin}: the test at line {test.line}"
    devices = _communicator(test, place)
    collective, ranks, notes = _identify(test, len(devices), origin, given, place)
    if test.unread_lines:
        lines = ", ".join(map(str, test.unread_lines[:10]))
        notes.append(f"Incomplete rows, of which only whole halves were kept, are at these lines: {lines}.")
    name = f"nccl-tests {collective}"
    subject = Subject(hashlib.sha256(f"{name} {ranks}".encode()).hexdigest(), name, collective, ranks, origin)
    content = msgspec.structs.replace(test, line=0, hint="", unread_lines=[])
    fingerprint = hashlib.sha256(json.dumps(msgspec.to_builtins([subject.digest, content])).encode()).hexdigest()
    results = _results(test)
    timer = "the host's time to enqueue" if test.cpu_time else "a host timer"
    method = (
        f"nccl-tests: by default the mean over ranks of {timer}, {'with' if test.graphs else 'without'} CUDA graphs"
    )
    agents = [
        AgentInfo(
            host=printable(device.host),
            node=printable(device.host),
            gpu=Gpu(printable(device.model), printable(f"{device.host}/{device.bus}/{device.number}"), 0, ""),
            versions=test.versions,
            nccl_settings=test.nccl_settings,
            ranks=(rank,),
        )
        for rank, device in enumerate(devices)
    ]
    settings = Settings(
        sizes=tuple(dict.fromkeys(result.size_bytes for result in results)),
        dtype=results[0].dtype if results else Settings().dtype,
        check=False,
    )
    imported = Imported(IMPORTED_NCCL_TESTS, fingerprint, notes, method, _error(test, results), agents, results)
    return create_imported(database, NewRun(subject, settings, tags, kind="import"), imported)


def _communicator(test: PrintedTest, place: str) -> list[Device]:
    """Rank 0's group, in order. JSON lists only the first GPU of each process."""
    listed = {device.rank: device for device in test.devices}
    firsts = [device for device in listed.values() if device.rank % test.gpus_per_process == 0]
    if max(len(listed), len(firsts) * test.gpus_per_process) > MAX_RANKS:
        raise UsageError(f"{place} has over {MAX_RANKS:,} ranks, which is the limit. Check its device list.")
    for first in firsts:
        for step in range(1, test.gpus_per_process):
            listed.setdefault(first.rank + step, first._replace(number=first.number + step, bus=""))
    return [device for _, device in sorted(listed.items()) if device.group == test.devices[0].group]


def _identify(test: PrintedTest, listed: int, origin: str, given: Given, place: str) -> tuple[str, int, list[str]]:
    stated = test.program and collective_name(test.program)
    collective, ranks = stated or given.collective, listed or given.ranks
    if collective and ranks:
        doubtful = not (stated and listed) and collective in SHAPES and not fitting(test, collective, ranks)
        doubt = f"warning: its table does not look like {collective} on {counted(ranks, 'rank')}. Check the options."
        return collective, ranks, [doubt] if doubtful else []
    fits, evidence = fitting(test, collective, ranks), "its table"
    for source, words in (("the command above it", test.hint), ("the file's name", Path(origin).name)):
        named = max((name for name in SHAPES if name in collective_name(words)), key=len, default=None)
        if len(fits) > 1 and (narrowed := [fit for fit in fits if fit[0] == named]):
            fits, evidence = narrowed, f"its table and {source}"
    names, counts = (list(dict.fromkeys(fit[part] for fit in fits)) for part in (0, 1))
    if len(fits) == 1:
        unstated = [] if collective else [f"the collective, {fits[0][0]}"]
        unstated += [] if ranks else [f"the rank count, {fits[0][1]}"]
        return *fits[0], [f"Inferred from {evidence}: {', and '.join(unstated)}."]
    wanted = {"--collective": not collective and len(names) != 1, "--gpus": not ranks and len(counts) != 1}
    flags = " and ".join(flag for flag, missing in wanted.items() if missing)
    either = f" It could be {' or '.join(map(str, names))}." if 1 < len(names) < 4 else ""
    raise UsageError(f"{place} does not state what it ran, and its table does not settle that.{either} Add {flags}.")


def _results(test: PrintedTest) -> list[Result]:
    """A sweep over several reductions or roots tells them apart as candidates."""
    variants = {(row.redop, row.root) for row in test.rows if row.redop != ""}
    return [
        Result(
            size_bytes=row.size_bytes,
            dtype=ELEMENTS.get(row.dtype, (row.dtype[:16],))[0],
            inplace=inplace,
            time_us=timing.time_us,
            algbw_gbps=timing.algbw_gbps,
            busbw_gbps=timing.busbw_gbps,
            wrong=int(min(abs(timing.check), MAX_SIZE)) if test.counts_wrong and timing.check is not None else None,
            candidate=f"{row.redop or ''} root {row.root}".removesuffix(" root -1").strip()
            if len(variants) > 1
            else None,
        )
        for row in test.rows
        if row.size_bytes
        for inplace, timing in ((False, row.out_of_place), (True, row.in_place))
        if timing
    ]


def _error(test: PrintedTest, results: Sequence[Result]) -> str | None:
    if wrong := [result for result in results if result.wrong]:
        return f"nccl-tests found wrong elements, first at {wrong[0].size_bytes} bytes."
    if test.failure:
        return f"nccl-tests failed: {test.failure}"
    return None if test.finished else f"The test stopped after {counted(len(test.rows), 'row')}, before its summary."
