"""NCCL's own collectives, as far as that needs no GPU."""

import pytest

import orch
from orch.db.values import TrialConditions
from orch.library.dispatching import current
from orch.plans.nccl import nccl_plan
from orch.records import NcclChoice, NcclDefault, NcclDefaults
from orch.runtime.nccl_lines import choices_in, offer_in
from orch.tuning.candidates import nccl_candidate
from orch.tuning.results import beats_beyond_noise
from orch.tuning.untuned import Situation
from tests.support import stored
from tests.support.commands import cli, cli_json

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
DEFAULTS = [("allreduce", 0, "Tree", "LL"), ("allreduce", 9000, "Ring", "Simple"), ("reduce", 0, "Ring", "LL")]
TREE, RING = NcclChoice("NVLSTree", "Simple", 4), NcclChoice("Ring", "LL128", 2)


def store_search(setting, ranks, timings):
    """`timings` has an NCCL choice or a plan, a size, a time, and whether it was confirmed."""
    writer, trials = stored.start(), []
    for what, size, time_us, chosen in timings:
        name, plan, geometry = "ring/t256/s1/ll16", what, {"threads": 256, "packet": "ll16"}
        if isinstance(what, NcclChoice):
            name, plan, _ = nccl_candidate(nccl_plan("allreduce", ranks, 0, True), what)
            geometry = {"threads": 0, "packet": ""}
        writer.add_plans([plan])
        facts = {"status": "ok", "dtype": "float16", "plan_digest": plan.digest, "split": 1, "chosen": chosen}
        trials.append(orch.Trial(candidate=name, size_bytes=size, time_us=time_us, **facts, **geometry))
    writer.add_trials(TrialConditions("cuda", setting, "nccl 2.28.9"), trials)
    writer.add_nccl_defaults(setting, NcclDefaults(2, ranks, [NcclDefault(*row) for row in DEFAULTS]))
    writer.finish([], "succeeded")


@pytest.fixture
def searched():
    ring = orch.new_plan("allreduce", 4, "ring")
    store_search("an older one", 4, [(RING, 4096, 1.0, True)])
    timings = [(TREE, 4096, 9.0, True), (ring, 4096, 3.0, True), (RING, 8192, 9.0, True), (RING, 1 << 26, 9.0, False)]
    timings += [(NcclChoice(), 1 << 20, 50.0, True), (RING, 1 << 20, 49.9, False), (ring, 1 << 20, 70.0, True)]
    store_search("4 x GPU\nallreduce,0,9,tree,ll,1,-1,-1", 4, timings)


def test_the_tuner_file_has_nccls_confirmed_winners_and_then_its_own_choices(searched, tmp_path):
    said = cli("best", "--nccl-tuner", "-o", tmp_path / "tuner.conf").stderr
    assert "NCCL_TUNER_CONFIG_FILE=" in said and "4 ranks on 2 nodes" in said and "any other number of nodes" in said
    rows = [line for line in (tmp_path / "tuner.conf").read_text().splitlines() if line[0] != "#"]
    assert [row.removesuffix(",2,4,-1,-1") for row in rows] == [
        "allreduce,2049,5792,nvls_tree,simple,4",
        "allreduce,5793,16384,ring,ll128,2",
        "allreduce,0,8999,tree,ll,0",
        f"allreduce,9000,{2**64 - 1},ring,simple,0",
        f"reduce,0,{2**64 - 1},ring,ll,0",
    ]
    assert "has not been tuned" in cli("best", "--nccl-tuner", "--gpus", 8, "-o", tmp_path / "x", status=1).stderr


def test_plans_and_nccl_each_win_their_sizes_and_dispatch_follows(searched, tmp_path):
    winners = cli_json("best", "allreduce", "-o", tmp_path / "tuning.json")[:3]
    assert [each["candidate"] for each in winners] == ["ring/t256/s1/ll16", "nccl/Ring/LL128/c2", "nccl/default"]
    with orch.dispatch(tuning=tmp_path / "tuning.json"):
        chosen = [current().choose(Situation("allreduce", (0,) * 4, size), "float16") for size in (4096, 1 << 20)]
    assert [bool(each.plan.nccl) for each in chosen] == [False, True]
    cli("plan", "convert", "allreduce", "--gpus", 4, "--tuned", "--size", "1M", "-o", tmp_path / "plan.json")
    assert orch.load(tmp_path / "plan.json").name.startswith("allreduce_ring")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("submit", "nccl:allreduce"), "this machine has no GPU"),
        (("tune", "allreduce", "NCCL:all_reduce", "--share"), "this machine has no GPU"),
        (("submit", "nccl:allreduce", "--backend", "cpu"), "need GPUs"),
        (("submit", "nccl:alltoall", "--in-place"), "cannot run alltoall in place"),
        (("submit", "nccl:allreduce", "--split", 2), "--split is for plans"),
        (("submit", "nccl:nothing"), "is not a collective"),
        (("check", "nccl:allreduce"), "has no plan"),
        (("tune", "nccl:allreduce", "--channels", "0"), "from 1 to 64"),
        (("submit", "allreduce", "--env", "LD_PRELOAD=x"), "only NCCL_* variables"),
        (("submit", "allreduce", "--env", "NCCL_NET_PLUGIN=x"), "--allow-env NCCL_NET_PLUGIN"),
        (("tune", "allreduce", "--detach", "--env", "NCCL_CONF_FILE=x"), "can load a library"),
        (("submit", "allreduce", "--env", "NCCL_ALGO"), "Give NAME=VALUE"),
    ],
)
def test_what_cannot_run_is_refused_at_once(arguments, expected):
    assert expected in cli(*arguments, "--gpus", 2, status=2, **NO_GPU).stderr
    assert not orch.runs()


def test_a_winner_beats_every_timing_of_the_default():
    assert [beats_beyond_noise(times, [10, 12, 11]) for times in ([9, 9.7], [5, 9.9], [9.9])] == [True, False, False]


def test_nccls_log_tells_what_it_offers_and_what_it_ran():
    def row(heading, *cells):
        return f"node:7:7 [0] NCCL INFO {heading:>13} |" + "".join(f" {cell} |" for cell in cells)

    lines = [
        "node:7:7 [0] NCCL INFO comm 0x1 rank 0 nRanks 16 nNodes 2 localRanks 8 localRank 0 MNNVL 0",
        row("Algorithm", "    Tree    ", "    Ring    "),
        row("Protocol", *["LL", "LL128", "Simple"] * 2),
        row("AllReduce", "6.8/   1.5", "14.0/   0.0", "8.4/  20.0", "0.0/   0.0", "0.0/   0.0", "9.0/ 300.5"),
        "node:7:7 [0] NCCL INFO 16 coll channels, 16 collnet channels, 0 nvls channels",
        "node:7:7 [0] NCCL INFO AllReduce: 4096 Bytes -> Algo NVLS_TREE proto SIMPLE channel{Lo..Hi}={2..5}",
    ]
    pairs = {("allreduce", "Tree", "LL"), ("allreduce", "Tree", "Simple"), ("allreduce", "Ring", "Simple")}
    assert offer_in(lines) == (pairs, 16, 2) and list(choices_in(lines)) == [TREE]
