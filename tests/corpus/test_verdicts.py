import pytest

from tests.support.samples import (
    MANIFEST,
    checked_sample,
    each,
    needs_corpus,
)

ERRORS = ("deadlock", "race", "wrong-result", "out-of-range")


@each([row["file"] for row in MANIFEST if row["expect"] != "parses"])
def test_every_label_of_the_corpus_gets_its_verdict(name):
    (row,) = (row for row in MANIFEST if row["file"] == name)
    report = checked_sample(name).report
    found = {finding.kind for finding in report.findings}
    assert report.verdict == ("error" if row["expect"] in ERRORS else "ok")
    if row["expect"] == "runs":
        assert ("upstream-limit" in found) == ("over upstream limit" in row["notes"])
    else:
        assert row["expect"] in found


@needs_corpus
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v1/v070_allreduce_nvls_n8.json", {"early-exit"}),
        ("v1/v070_allgather_barrier_n8.json", {"early-entry"}),
        ("v1/checkedin_v070_sendrecv.json", {"launch-race"}),
        ("v2/multi_send_recv_2x4.json", {"unflushed-port"}),
        ("v2/allgather_ring_n4.json", {"relaxed-signal"}),
        ("v2/default_reducescatter_tbg1_2x4.json", {"packet-order", "missing-barrier", "upstream-difference"}),
        ("v1/v070_allgather_allpairs_multinodes_packets_2x4.json", set()),
        ("v2/allreduce_naivy_n8.json", set()),
    ],
)
def test_the_known_traps_get_exactly_their_warnings(name, expected):
    assert {finding.kind for finding in checked_sample(name).report.findings} == expected
