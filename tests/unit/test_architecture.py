"""Rules of the code's shape that import-linter cannot express."""

import ast
import re
from collections import defaultdict

import pytest

from tests.support.samples import ROOT

SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / "orch").rglob("*.py")}


def files_matching(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_no_transaction_leaves_db():
    assert {name.rpartition("/")[0] for name in files_matching(r"\.(transaction|reading)\(")} == {"orch/db"}


def test_rays_private_names_stay_in_one_module():
    private = r"\bray\._|\bray\.scripts|__ray_|__internal_|\._do_request|_temp_dir|\b_node_ip|\"_nsight"
    assert files_matching(private) == {"orch/orchestrator/cluster/ray_internals.py"}


@pytest.mark.parametrize("kind", ["plan", "search", "import"])
def test_no_code_branches_on_a_runs_kind(kind):
    assert files_matching(rf'kind [!=]= "{kind}"') == set()


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for name, text in SOURCES.items():
        for node in ast.parse(text).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
