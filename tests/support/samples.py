"""The plans that tests run: the outside corpus if it is at hand, and one of our own for each family of ops."""

import csv
import functools
import os
import tarfile
from pathlib import Path

import pytest

import orch
from orch.plans.algorithms import ALGORITHMS
from orch.plans.checker.verdict import examine
from tests.support.notation import GOODBYE, HELLO, plan_of

CORPUS = Path(os.environ.get("ORCH_PLAN_CORPUS", "ORCH_PLAN_CORPUS is not set"))
LARGE = bool(os.environ.get("ORCH_TEST_LARGE"))  # adds what would take CI past its time
ROOT = Path(__file__).parents[2]
EXAMPLES, DOCS, FIXTURES = ROOT / "examples", ROOT / "docs", ROOT / "tests" / "fixtures"
DTYPES = ("float16", "bfloat16", "float32", "int32", "uint32")
ODD_SIZE = 100_003 * 6

needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="set ORCH_PLAN_CORPUS to a folder of MSCCL++ plans")
MANIFEST = (
    list(csv.DictReader((CORPUS / "MANIFEST.tsv").read_text().splitlines(), delimiter="\t")) if CORPUS.is_dir() else []
)
RUNS = [row["file"] for row in MANIFEST if row["expect"] == "runs"]
TWO_NODE = [name for name in RUNS if "_2x" in name]
XML_ARCHIVE = Path(os.environ.get("ORCH_MSCCL_XML_SAMPLES", "ORCH_MSCCL_XML_SAMPLES is not set"))
needs_xml = pytest.mark.skipif(
    not XML_ARCHIVE.is_file(), reason="set ORCH_MSCCL_XML_SAMPLES to an archive of XML files"
)
ALGORITHM_FILES = sorted((EXAMPLES / "algorithms").glob("*.py"))
ROOTED = ("broadcast", "reduce", "gather", "scatter")
BUILT_INS = [(algorithm.collective, algorithm.name) for algorithm in ALGORITHMS]
IN_TWO_FORMS = [(collective, algo) for collective, algo in BUILT_INS if collective != "sendrecv"]


@functools.cache
def sample(name):
    return orch.load(CORPUS / name)


@functools.cache
def checked_sample(name):
    return examine(sample(name))


@functools.cache
def xml_samples():
    if not XML_ARCHIVE.is_file():
        return {}
    with tarfile.open(XML_ARCHIVE) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.name.endswith(".xml")}


each_xml = pytest.mark.parametrize("name", sorted(xml_samples()) or [pytest.param("", marks=needs_xml)])


def two_sizes_within(plan, most):
    """The least that it allows, and an uneven one."""
    least = max(plan.min_size, 1024) + -max(plan.min_size, 1024) % (4 * plan.ranks)
    return [least, min(plan.max_size, max(least + 4 * 1237 * plan.ranks, most))]


def each(names):
    return pytest.mark.parametrize("name", names or [pytest.param("", marks=needs_corpus)])


def within_bounds(plan, size):
    """Far enough inside that rounding to whole elements stays inside."""
    return (
        size
        if plan.min_size <= size <= plan.max_size
        else plan.max_size
        if size > plan.max_size
        else plan.min_size + size
    )


def varied(name):
    """A data type and a packet type, so that the corpus as a whole covers every pair."""
    position = RUNS.index(name)
    return {"dtype": DTYPES[position % 5], "packet": ("ll16", "ll8")[position // 5 % 2]}


def reducing(reduction):
    both = "i[{me}] r{peer}.i[{me}]"
    return plan_of(
        "allreduce", f"{HELLO}; rres i[{{me}}] {reduction} r{{peer}}.i[{{me}}] -> {both}; {GOODBYE}", per_part=2
    )


FAMILIES = {
    "put": plan_of("allgather", f"{HELLO}; put o[{{me}}] -> r{{peer}}.o[{{me}}]; {GOODBYE}"),
    "get and copy": plan_of(
        "allgather", f"{HELLO}; get r{{peer}}.i[0] -> o[{{peer}}]; copy i[0] -> o[{{me}}]; {GOODBYE}", inplace=False
    ),
    "reduce": reducing("+"),
    "min": reducing("min"),
    "max": reducing("max"),
    "packets": plan_of(
        "allreduce",
        "ppkt i[{peer}] -> r{peer}.s*[0]; nop; recpkt i[{me}] + s*[0] -> i[{me}] s*[1]; nop; "
        "rppkt s*[1] -> r{peer}.s*[2]; upkt s*[2] -> i[{peer}]",
        per_part=2,
        scratch=3,
    ),
    "ports": plan_of(
        "sendrecv",
        "cpkt i[0] -> s*[0]; nop; ppkt port s*[0] -> r{peer}.s*[1]; upkt s*[1] -> o[0]",
        "signal port r{peer} #1; wait port r{peer} #1; nop; pwsf i[1] -> r{peer}.o[1] #1; wait port r{peer} #1",
        per_part=2,
        scratch=2,
        inplace=False,
    ),
    "switch": plan_of(
        "allreduce", f"{HELLO}; glres r0.i[{{me}}] r1.i[{{me}}] -> r0.i[{{me}}] r1.i[{{me}}]; {GOODBYE}", per_part=2
    ),
    "group load": plan_of(
        "reducescatter", f"{HELLO}; glre r0.i[{{me}}] r1.i[{{me}}] -> o[0]; {GOODBYE}", inplace=False
    ),
    "barrier and shares": plan_of(
        "sendrecv",
        f"{HELLO}; barrier 0 2; put i[0:2] -> r{{peer}}.o[0:2] @0/2; barrier 0 2; {GOODBYE}",
        "barrier 0 2; put i[0:2] -> r{peer}.o[0:2] @1/2; barrier 0 2",
        per_part=2,
        inplace=False,
    ),
    "pipeline and semaphores": plan_of(
        "sendrecv",
        f"{HELLO}; pipeline 1024 1 (sem_acquire 0; nop; put i[0] -> r{{peer}}.s[0]; nop; signal r{{peer}} #1)",
        "pipeline 1024 1 (wait r{peer} #1; nop; copy s[0] -> o[0]; nop; sem_release 0)",
        scratch=1,
        semaphores=[2],
        inplace=False,
    ),
}
DEADLOCK = plan_of(
    "allgather", "wait r{peer}; nop; put o[{me}] -> r{peer}.o[{me}]; nop; signal r{peer}", name="deadlock"
)
# Its pipeline covers one chunk of a two-chunk copy, which is enough only while both fit in one round.
WRONG_FROM_8K = plan_of(
    "sendrecv", f"{HELLO}; pipeline 4096 1 (put i[0:2] -> r{{peer}}.o[0:2]); {GOODBYE}", per_part=2, inplace=False
)
