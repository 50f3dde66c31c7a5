import codecs
import re

import pytest

import orch
from orch.plans.formats.loader import parse_plan
from tests.support.commands import cli
from tests.support.in_process import fault_across, islands_of
from tests.support.samples import FIXTURES

TEXT = (FIXTURES / "ring_allreduce.xml").read_text()


def read(text, encoding="utf-8"):
    return parse_plan(text.encode(encoding), "ring.xml")


def line_of(piece):
    return f"ring.xml:{TEXT[: TEXT.index(piece)].count(chr(10)) + 1}"


@pytest.mark.parametrize("protocol", ["Simple", "LL", "LL128"])
def test_a_ring_is_proved_and_right(protocol):
    plan = read(TEXT.replace('"Simple"', f'"{protocol}"'))
    assert (plan.collective, plan.ranks, plan.inplace, plan.min_size, plan.max_size) == (
        "allreduce",
        3,
        False,
        0,
        2**64 - 1,
    )
    assert orch.check(plan).findings == []
    assert fault_across(plan, islands_of(3), op="max") == fault_across(plan, islands_of(1, 2)) == ""


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (codecs.BOM_UTF8.decode() + TEXT.replace("\n", "\r\n"), "utf-8"),
        (f'<?xml version="1.0" encoding="UTF-16"?>\n{TEXT}', "utf-16"),
        (f'made by a tool, at 3 < 4\n\n<?xml version="1.0"?>\n<!-- a ring -->{TEXT}', "utf-8"),
        (TEXT.upper().replace("RING_ALLREDUCE", "ring_allreduce"), "utf-8"),
        (TEXT.replace("<tb ", '<note about="this"/><tb colour="red" '), "utf-8"),
    ],
    ids=["bom and crlf", "utf-16", "lines above", "upper case", "extras"],
)
def test_it_reads_the_same_however_it_was_saved(text, encoding):
    assert read(text, encoding).digest == read(TEXT).digest


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ('depid="0" deps="4"', 'depid="-1" deps="-1"', "race"),
        ('s="0" type="s"', 's="0" type="nop"', "deadlock"),
        ('type="rrs"', 'type="rcs"', "wrong-result"),
        ('hasdep="1"', 'hasdep="0"', "deadlock"),
        ('srcoff="2"', 'srcoff="3"', "out-of-range"),
    ],
)
def test_a_dropped_dependency_send_or_addend_is_an_error_with_a_line(right, wrong, kind):
    finding, *_ = orch.check(read(TEXT.replace(right, wrong, 1))).findings
    assert (finding.severity, finding.kind) == ("error", kind) and re.fullmatch(r"ring.xml:\d+", finding.source)
    assert kind in ("deadlock", "race") or line_of(right) in finding.message


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ('type="rrs"', 'type="rrz"', "unknown step type 'rrz'"),
        ('cnt="1"', 'cnt="one"', "'cnt' has 'one'"),
        ('cnt="1"', "cnt=1", "broken XML"),
        ('s="1" type', 's="0" type', "Give each its own"),
        ('dstbuf="s" dstoff="0"', 'dstbuf="s" dstoff="7"', "index out of range"),
        ('ngpus="3"', 'ngpus="4"', "Give one for each id"),
        ('nchunksperloop="3"', "", "'nchunksperloop' is missing"),
        ("<algo", '<!DOCTYPE algo [<!ENTITY a "b">]><algo', "expands no entities"),
        ("</gpu>", "<a>" * 40, "nests more than 32"),
        ("</gpu>", "<a/>" * 130_000, "over 125,000 elements"),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_file_is_refused_with_its_line(right, wrong, expected):
    with pytest.raises(orch.OrchError, match=f"{line_of(right)}: .*{expected}"):
        read(TEXT.replace(right, wrong, 1))


@pytest.mark.parametrize(
    ("collective", "gpus", "in_xml", "in_json"),
    [("custom", 3, "Set 'coll' to", "Set 'collective' to"), ("allreduce", 4, "its 'ngpus'", "its 'gpus' list")],
)
def test_an_error_names_a_key_that_the_users_file_has(tmp_path, collective, gpus, in_xml, in_json):
    (xml := tmp_path / "ring.xml").write_text(TEXT.replace('coll="allreduce"', f'coll="{collective}"'))
    cli("plan", "convert", xml, "-o", (converted := tmp_path / "ring.json"))
    for path, expected in ((xml, in_xml), (converted, in_json)):
        assert expected in cli("submit", path, "--gpus", gpus, "--backend", "cpu", status=2).stderr
