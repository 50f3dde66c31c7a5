"""Writing to the terminal. Users' text stays text."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from itertools import chain

import msgspec

from orch.phrases import printable


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def notice(text: str, *, multiline: bool = False) -> None:
    for line in text.split("\n") if multiline else [text]:
        print(printable(line), file=sys.stderr, flush=True)


def print_json(record: object) -> None:
    print(json.dumps(msgspec.to_builtins(record)), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, align: str = "") -> None:
    """`align` has > for each column that is aligned right. Nothing is wrapped or cut."""
    cells = [list(header), *([printable("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        sides = align.ljust(len(row), "<")
        say("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip())


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def as_text(cell: object) -> object:
        # A spreadsheet would run these as formulas.
        if not isinstance(cell, str):
            return cell
        return f"'{printable(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else printable(cell)

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(as_text, row) for row in chain([header], rows) if row)
    sys.stdout.flush()
