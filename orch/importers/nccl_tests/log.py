"""Reads the text that nccl-tests prints. Patterns match anywhere in a line, after any launcher's prefix."""

import re
from collections.abc import Iterable
from enum import IntEnum

from orch.importers.nccl_tests.printed import (
    ELEMENTS,
    Device,
    PrintedTest,
    Row,
    Timing,
    finite,
    nccl_version,
    program_in,
)

_LONGEST_LINE = 1000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TASK = re.compile(r"\[\d+,\d+\]<std|^\d+:(?!\S)")  # as mpirun and srun label a process's lines
_DEBUG = re.compile(r":\d{1,9}:\d{1,9} \[\d+\] ")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*(e[-+]?\d+)?|nan|inf)|n/a")
_I = re.IGNORECASE
_VERSION = re.compile(r"nccl-tests version (\S+)(?:.*nccl-library=(\d{1,9}))?", _I)
_STARTING = re.compile(r"Collective test starting:\s*(\S+)", _I)
_BANNER = re.compile(r"nThread\s+(\d{1,4})\s+nGpus\s+(\d{1,4})\s", _I)
_DEVICE = re.compile(
    r"Rank\s+(\d{1,6})\s+(?:Group\s+(\d{1,9})\s+)?Pid\s+(\d{1,9})\s+on\s+(\S+)\s+device\s+(\d{1,4})\s+\[([^\]]*)\](.*)",
    _I,
)
_HEADER = re.compile(r"\bsize\s+count\s+type\s.*algbw.*", _I)
_ROW = re.compile(rf"(?<![\w.])(\d{{1,18}})\s+(\d{{1,18}})\s+({'|'.join(ELEMENTS)})(?!\S)(.*)", _I)
_FOOTER = re.compile(r"(Out of bounds values|Avg bus bandwidth)\s*:.*", _I)
_FAILURE = re.compile(r"Test (NCCL|CUDA) failure.*|Test timeout.*", _I)
_LIBRARY = re.compile(r"NCCL version (\d+\.\d+\.\d+)", _I)
_SETTING = re.compile(r"\b(NCCL_\w+) set by environment to (\S*[^\s.])")


class _Stage(IntEnum):
    """A line that does not advance the stage starts another test."""

    VERSION = 1
    STARTING = 2
    BANNER = 3
    DEVICES = 4
    TABLE = 5


class _TestReader:
    def __init__(self, line: int, hint: str) -> None:
        self.test, self.stage = PrintedTest(line=line, hint=hint), 0
        self._columns: list[str] = []
        self._width = 4  # of each half of a row
        self._open: tuple[int, Row, list[str]] | None = None  # a row that debug output cut in two

    def read_header(self, text: str) -> None:
        self._columns = columns = text.lower().split()
        halves = [position for position, name in enumerate(columns) if name == "algbw"]
        self._width = max(4, halves[-1] - halves[0])
        self.test.counts_wrong, self.test.cpu_time = "error" not in columns, "cputime" in columns

    def read_table_line(self, number: int, line: str) -> None:
        line = self._without_debug_output(line).lower()
        if row := _ROW.search(line):
            self.close_row()
            cells = row[4].split()
            redop = cells.pop(0) if cells and not _NUMBER.fullmatch(cells[0]) else ""
            root = cells.pop(0) if cells and "root" in self._columns else "-1"
            head = Row(
                *(int(row[1]), int(row[2]), row[3], redop if "redop" in self._columns else None),
                *(int(root) if root.isdecimal() else -1, None, None),
            )
            self._open = number, head, cells
        elif self._open:
            cells = _trailing_numbers(line.split())
            self._open[2].extend(cells if len(cells) % self._width == 0 else ())
        if self._open and len(self._open[2]) >= 2 * self._width:
            self.close_row()

    def _without_debug_output(self, line: str) -> str:
        """NCCL writes its host's name straight after whatever nccl-tests had printed of a row."""
        if not (debug := _DEBUG.search(line)):
            return line
        before = line[: debug.start()]
        last_word = before.rpartition(" ")[2]
        hosts = {device.host for device in self.test.devices}
        glued = [start for start in range(len(last_word)) if last_word[start:] in hosts]
        host_at = glued[0] if glued else len(last_word) - len(last_word.lstrip("-0123456789."))
        return before[: len(before) - len(last_word) + host_at]

    def close_row(self) -> None:
        if not self._open:
            return
        (number, head, cells), self._open = self._open, None
        out_of_place, in_place = (_timing(cells[start : start + 4]) for start in (0, self._width))
        if out_of_place or in_place:
            self.test.rows.append(head._replace(out_of_place=out_of_place, in_place=in_place))
        if not (out_of_place and in_place):
            self.test.unread_lines.append(number)


def _trailing_numbers(cells: list[str]) -> list[str]:
    count = next((count for count, cell in enumerate(reversed(cells)) if not _NUMBER.fullmatch(cell)), len(cells))
    return cells[len(cells) - count :]


def _timing(cells: list[str]) -> Timing | None:
    return Timing(*map(finite, cells)) if len(cells) == 4 and all(map(_NUMBER.fullmatch, cells)) else None


class _LogReader:
    def __init__(self) -> None:
        self.readers: list[_TestReader] = []
        self._by_task: dict[str, _TestReader] = {}  # processes built without MPI each print a test, at once
        self._hint = ""

    def _at(self, stage: _Stage, task: str, number: int) -> _TestReader:
        reader = self._by_task.get(task)
        if not reader or reader.stage >= stage:
            reader = self._by_task[task] = _TestReader(number, self._hint)
            self.readers.append(reader)
            self._hint = ""
        reader.stage = stage
        return reader

    def read(self, number: int, line: str) -> None:
        task = label[0] if (label := _TASK.search(line)) else ""
        if found := _VERSION.search(line):
            versions = self._at(_Stage.VERSION, task, number).test.versions
            versions |= {"nccl-tests": found[1]} | ({"nccl": nccl_version(int(found[2]))} if found[2] else {})
        elif found := _STARTING.search(line):
            self._at(_Stage.STARTING, task, number).test.program = program_in(found[1])
        elif found := _BANNER.search(line):
            test = self._at(_Stage.BANNER, task, number).test
            test.gpus_per_process = max(1, int(found[1]) * int(found[2]))
            test.graphs = bool(re.search(r"graph:\s*[1-9]", line, _I))
        elif found := _DEVICE.search(line):
            rank, group, pid, host, device, bus, model = found.groups("0")
            reader = self._by_task.get(task)
            if not reader or reader.stage != _Stage.DEVICES or int(rank) == 0:
                reader = self._at(_Stage.DEVICES, task, number)
            reader.test.devices.append(Device(int(rank), int(group), int(pid), host, int(device), bus, model.strip()))
        elif found := _HEADER.search(line):
            self._at(_Stage.TABLE, task, number).read_header(found[0])
        else:
            reader = self._by_task.get(task) or (self.readers[-1] if self.readers else None)
            if reader:
                _read_within_test(reader, number, line, own=task in self._by_task)
            if "_perf" in line and "concluded" not in line:
                self._hint = program_in(line) or self._hint


def _read_within_test(reader: _TestReader, number: int, line: str, own: bool) -> None:
    """Any process may report a failure or a setting, but only the test's own prints its table."""
    test = reader.test
    if found := _FOOTER.search(line):
        test.finished = True
        if "failed" in found[0].lower():
            test.failure = test.failure or found[0]
    elif test.finished:
        return
    elif found := _FAILURE.search(line):
        test.failure = test.failure or found[0].strip()
    else:
        if found := _LIBRARY.search(line):
            test.versions.setdefault("nccl", found[1])
        elif found := _SETTING.search(line):
            test.nccl_settings[found[1]] = found[2]
        if own and reader.stage == _Stage.TABLE:
            reader.read_table_line(number, line)


def read_log(lines: Iterable[str]) -> list[PrintedTest]:
    log = _LogReader()
    for number, line in enumerate(lines, 1):
        if words := _COLOUR.sub("", line[:_LONGEST_LINE]).split():
            log.read(number, " ".join(words))
    for reader in log.readers:
        reader.close_row()
    return [reader.test for reader in log.readers]
