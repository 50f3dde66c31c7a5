import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from orch.analysis.metrics import METRICS, RAY_PREFIX
from tests.support.commands import cli
from tests.support.nights import Nights
from tests.support.queueing import QUICK
from tests.support.samples import LARGE
from tests.support.servers import eventually, service

LABELS = {RAY_PREFIX + metric.name: metric.labels for metric in METRICS}


def gauges(text):
    """Leaves out Ray's own metrics, and the labels that it adds."""
    return {
        (sample.name, *(sample.labels.get(label, "") for label in LABELS[sample.name])): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name in LABELS
    }


@pytest.mark.skipif(not LARGE, reason="takes two minutes: set ORCH_TEST_LARGE=1")
def test_the_service_exports_what_the_command_prints_and_drops_a_suspect_that_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_HOME", str(tmp_path))
    nights = Nights(tmp_path, is_dated=False)
    nights.add({"gpu3": 0.25})
    with service() as started:
        headers = {"Authorization": f"Bearer {Path(started['token_file']).read_text()}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def exported():
            with opener.open(urllib.request.Request(started["metrics"], headers=headers), timeout=60) as reply:
                return gauges(reply.read().decode())

        printed = gauges(cli("metrics").stdout)
        assert printed["ray_orch_suspect", "gpu3", "", "node", "slow"] == 1
        eventually(lambda: exported() == printed)
        nights.add()
        cli("submit", "allreduce", "--gpus", 2, *QUICK)
        printed = gauges(cli("metrics").stdout)
        assert any(key[0] == "ray_orch_host_busbw_gbps" and "built-in allreduce" in key for key in printed)
        assert not any(key[0] == "ray_orch_suspect" for key in printed)
        eventually(lambda: exported() == printed)
