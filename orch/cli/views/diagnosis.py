"""How a diagnosis looks in the terminal."""

import shutil

from orch.analysis.diagnosis.matrix import Matrix, Square, matrices
from orch.analysis.diagnosis.verdict import Examination, some_runs
from orch.cli.output import print_json, say
from orch.phrases import printable

_MARKS = {"normal": ".", "slow": "s", "failed": "X", "passed": "o", "missing": "-"}
_COLUMNS_PER_FIGURE = 5


def print_diagnosis(findings: Examination, as_json: bool) -> None:
    diagnosis = findings.diagnosis
    if as_json:
        return print_json(diagnosis)
    for matrix in (drawn := matrices(findings.evidence)):
        _print_matrix(matrix)
    if drawn:
        say("Figures are percent of normal speed. s or * slow, X failed, - not run, . normal, o passed but not judged.")
        say()
    say(f"{diagnosis.verdict}: {diagnosis.headline}")
    for suspect in diagnosis.suspects:
        say()
        say(f"{suspect.fault} {suspect.kind} {' to '.join(suspect.hosts)}")
        for line in (*suspect.reason.split("; "), *suspect.warnings):
            say(f"  {line}")
        say(f"  runs: {some_runs(suspect.runs)}")
        say(f"  test again: {suspect.retest}")
    for note in diagnosis.notes:
        say()
        say(note)
    return None


def _print_matrix(matrix: Matrix) -> None:
    count, names = len(matrix.hosts), list(map(printable, matrix.hosts))
    margin = len(str(count)) + 1 + max(map(len, names))
    has_room = margin + _COLUMNS_PER_FIGURE * count <= shutil.get_terminal_size((120, 0)).columns

    def text(square: Square) -> str:
        if not has_room:
            return _MARKS[square.state]
        shown = f"{square.speed * 100:.0f}" if square.speed else _MARKS[square.state]
        return f"{shown}{'*' if square.state == 'slow' else ' '}".rjust(_COLUMNS_PER_FIGURE)

    say(f"With {matrix.title}:")
    columns = (f"{n} ".rjust(_COLUMNS_PER_FIGURE) if has_room else str(n % 10) for n in range(1, count + 1))
    say(f"{'':{margin}} {''.join(columns)}".rstrip())
    for number, (name, row) in enumerate(zip(names, matrix.rows, strict=True), 1):
        say(f"{f'{number:>{len(str(count))}} {name}':{margin}} {''.join(map(text, row))}".rstrip())
    say()
