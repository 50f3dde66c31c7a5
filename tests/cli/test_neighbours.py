"""An algorithm in Python is built with the modules beside it, as they are now."""

import importlib
import os
import sys

import pytest

import orch
from tests.support.commands import cli, cli_json

ALGORITHM = """
import orch
{imports}

def chain(gpus):
    {late_imports}
    b = orch.Builder("broadcast", gpus, chunks=CHUNKS, inplace=True)
    b.copy(b.input[0], b.input[1])
    return b
"""
# For each way to reach a neighbour: the imports, the file with the value, and any other files.
LAYOUTS = {
    "a module": ("from common import CHUNKS", "common.py", {}),
    "through another": ("from helper import CHUNKS", "common.py", {"helper.py": "from common import CHUNKS"}),
    "a package": ("from common import CHUNKS", "common/sizes.py", {"common/__init__.py": "from .sizes import CHUNKS"}),
    "a bare folder": ("from common.sizes import CHUNKS", "common/sizes.py", {}),
    "a name of the standard library": ("from sched import CHUNKS", "sched.py", {}),
    "a folder that it adds": (
        "import os, sys; sys.path.append(os.path.dirname(__file__) + '/lib'); from common import CHUNKS",
        "lib/common.py",
        {},
    ),
}


def write(folder, chunks, layout="a module", late=False):
    imports, holder, others = LAYOUTS[layout]
    algorithm = ALGORITHM.format(imports="" if late else imports, late_imports=imports if late else "")
    for name, text in {"algo.py": algorithm, holder: f"CHUNKS = {chunks}", **others}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (1e9, 1e9))  # as if every edit came within one second
    return folder / "algo.py"


def chunks_of(path):
    return orch.load(path, gpus=2).specs[0].input


@pytest.fixture(autouse=True)
def bytecode_is_written(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.delitem(sys.modules, "sched", raising=False)


@pytest.mark.parametrize("late", [False, True], ids=["at the top", "in the function"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_file_gets_its_own_neighbours_as_they_are_now(tmp_path, layout, late):
    search_path = sys.path.copy()
    one, other = write(tmp_path / "a", 1, layout, late), write(tmp_path / "b", 4, layout, late)
    assert [chunks_of(path) for path in (one, other, one)] == [1, 4, 1]
    assert chunks_of(write(tmp_path / "a", 2, layout, late)) == 2
    assert sys.path == search_path and not {"common", "helper", "sched"} & sys.modules.keys()


def test_one_command_builds_two_files_each_with_its_own_neighbour(tmp_path):
    good, bad = write(tmp_path / "a", 1), write(tmp_path / "b", 0)
    assert "`chunks` is 0" in cli("check", good, bad, "--gpus", 2, status=2).stderr
    assert cli_json("check", bad, good, "--gpus", 2, status=2)[0]["plan"] == str(good)


@pytest.mark.parametrize("folder", ["a", "elsewhere"])
def test_a_module_that_the_application_imported_is_neither_used_nor_lost(tmp_path, monkeypatch, folder):
    monkeypatch.syspath_prepend(write(tmp_path / folder, 7).parent)
    theirs = importlib.import_module("common")
    try:
        assert chunks_of(write(tmp_path / "a", 3)) == 3
        assert sys.modules["common"] is theirs and theirs.CHUNKS == 7
    finally:
        del sys.modules["common"]


def test_a_file_does_not_get_the_neighbour_of_an_earlier_one(tmp_path):
    chunks_of(write(tmp_path / "a", 1))
    alone = write(tmp_path / "b", 4)
    (alone.parent / "common.py").unlink()
    with pytest.raises(orch.OrchError, match="No module named 'common'"):
        chunks_of(alone)


def test_a_broken_neighbour_is_named_with_its_line(tmp_path):
    with pytest.raises(orch.OrchError, match=r"common.py:1: SyntaxError"):
        chunks_of(write(tmp_path, "("))
    assert chunks_of(write(tmp_path, 2)) == 2
