import re

from msgspec.structs import replace

import orch
from tests.support import stored
from tests.support.commands import cli
from tests.support.logs import pair_log
from tests.support.nights import Nights
from tests.support.notation import reread
from tests.support.programs import browser_page
from tests.support.samples import FAMILIES, FIXTURES

NAME = """=1+1 <script>document.title = "ran"</script> "><img src="http://127.0.0.1:9/x"> $\\frac$ {{ 7*7 }} 漢"""


def test_a_report_renders_offline_with_every_part_and_names_stay_text(tmp_path):
    stored.restore(FIXTURES / "schema_0001.sql")
    plan = reread(replace(FAMILIES["reduce"], name=NAME))
    for time in (3, 4):
        stored.store({1024: time, 1 << 20: 10 * time}, stored.agents_on(NAME, NAME), plan=plan, tags=[NAME])
    orch.submit(FAMILIES["put"], detach=True)
    assert cli("report", *range(1, 7), "last", "-q", "-o", tmp_path / "report.html").stderr == ""
    requests = []
    with browser_page() as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: requests.append(message.text))
        page.goto(address := (tmp_path / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert page.title() == "orch report: run 1, 2, 3, 4, 5, 6" and page.locator("script").count() == 0
        assert page.locator("#run4").inner_text() == f"Run 4: {NAME}"
        pictures = page.eval_on_selector_all(
            "img", "all => all.filter(each => each.naturalWidth).map(each => each.alt)"
        )
        text = page.inner_text("body")
    # GPU times and CPU times have a chart each.
    assert [alt.split()[0] for alt in pictures] == ["Latency", "Latency", "How", "Latency", "When"]
    for part in ("These runs are unlike", "direct/t256/s1/ll16", "error: deadlock", "driver 580.178.04", "2 runs of"):
        assert part in text


def test_a_report_that_cannot_be_made_leaves_the_earlier_file(tmp_path):
    (earlier := tmp_path / "report.html").write_text("kept")
    stored.store({})
    assert "There is no run 99" in cli("report", 1, 99, "-o", earlier, status=2).stderr
    assert "No runs match" in cli("report", "--tag", "absent", "-o", earlier, status=2).stderr
    assert earlier.read_text() == "kept"


def test_a_trend_joins_only_dated_runs_on_the_same_hosts(tmp_path):
    for day, hosts in enumerate(["ab", "ab", "ac", "ab"], 1):
        (tmp_path / "a.log").write_text(pair_log([f"{host}.cluster.example" for host in hosts], speed=1 + day / 100))
        cli("import", "nccl-tests", tmp_path / "a.log", *("--date", f"2026-01-0{day}") * (day < 4))
    cli("report", "--backend", "nccl-tests", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r"(\d+) runs of this plan on (.*),", page) == [("2", "a.cluster.example b.cluster.example")]
    assert "run 3: a.cluster.example c.cluster.example" in page and "c.cluster.example" in cli("runs").stdout


def test_a_report_diagnoses_from_three_sets_of_hosts(tmp_path):
    has_heat_map = []
    for hosts in ("ab", "ac", "bc"):
        (tmp_path / "a.log").write_text(pair_log([f"{host}.cluster.example" for host in hosts]))
        cli("import", "nccl-tests", tmp_path / "a.log")
        cli("report", "--backend", "nccl-tests", "-o", tmp_path / "report.html")
        has_heat_map.append("<h2>Pairs</h2>" in (tmp_path / "report.html").read_text())
    assert has_heat_map == [False, False, True]


def test_a_report_leads_with_what_changed_and_draws_those_trends(tmp_path):
    nights, hosts = Nights(tmp_path), [f"gpu{number}" for number in range(1, 9)]
    for speeds in ({}, {}, {"gpu8": 0.5}, {"gpu8": 0.5}):
        nights.add(speeds, hosts)
    cli("report", "--tag", "nightly", "-o", tmp_path / "report.html")
    with browser_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        top, _, rest = page.inner_text("body").partition("112 runs:")
    for part in ("--tag nightly, measured from 2026-01-0", "slow node gpu8", "29.3 GB/s", "7 of 28 tests", "7 on gpu8"):
        assert part in top
    assert top.count("+100%") == 6 and re.search(r"gpu8\s+2026-01-0[23]", top)
    assert ["gpu8" in hosts for hosts in re.findall("runs of this plan on (.*),", rest)] == [True] * 7 + [False]
    nights.add({}, hosts)
    cli("report", "--tag", "nightly", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Healthy:" in page and "Faster:" in page and "Slower:" not in page
