import faulthandler
from unittest.mock import patch

import pytest
import torch

import orch.torch
from tests.pytorch.random_programs import HALF, Runner, wrong_seeds
from tests.support.ranks import on_ranks, outcomes, start
from tests.support.samples import LARGE

pytestmark = pytest.mark.gpu
PROGRAMS = {2: 250, 3: 150, 4: 100} if LARGE else {2: 20, 3: 12, 4: 8}  # by the number of ranks


def ordinary(number, group):
    return torch.empty(2 * HALF, dtype=torch.int32, device="cuda")


def registered_in_the_subgroup(number, group):
    return orch.torch.empty(2 * HALF, torch.int32, group) if number else ordinary(number, group)


def on_both_back_ends(rank, ranks):
    device, seeds = start(), range(1000 * ranks, 1000 * ranks + PROGRAMS[ranks])
    ours = Runner("orch", device, registered_in_the_subgroup if ranks == 3 else ordinary)
    wrong = {"orch": list(wrong_seeds(ours, seeds)), "nccl": list(wrong_seeds(Runner("nccl", device, ordinary), seeds))}
    return wrong, orch.torch.calls()


@pytest.mark.parametrize("ranks", PROGRAMS)
def test_random_programs_give_the_models_results_as_nccl_does(ranks):
    for wrong, calls in on_ranks(ranks, on_both_back_ends, ranks, seconds=560):
        assert wrong == {"orch": [], "nccl": []}
        assert min(calls["orch"], calls["fallback"]) > PROGRAMS[ranks] / 2


def without_the_order_of_eager_calls():
    from orch.communicator.cuda.order import CallOrder

    return patch.object(CallOrder, "_wait_outside_graph")


def without_the_wait_at_the_start_of_a_graph():
    from orch.communicator.cuda.order import CallOrder

    return patch.object(CallOrder, "_wait_at_replay")


def without_the_record_at_the_end_of_a_graph():
    from orch.communicator.cuda.order import CallOrder

    return patch.object(CallOrder, "_record_at_replay")


def without_the_order_of_streams_within_a_graph():
    from orch.communicator.cuda.order import CallOrder

    return patch.object(CallOrder, "_wait_within_graph")


def with_nccl_on_its_own_stream():
    from orch.torch.gpu import GpuCalls

    plain = GpuCalls.run

    def run(self, name, request, arguments, keywords):
        if not self._decide(request)[1] or torch.cuda.is_current_stream_capturing():
            return plain(self, name, request, arguments, keywords)
        return getattr(self._plain, name)(*arguments, **keywords)

    return patch.object(GpuCalls, "run", run)


def with_sends_outside_the_order():
    from orch.torch.gpu import GpuCalls

    plain = GpuCalls.in_order
    return patch.object(GpuCalls, "in_order", lambda self, enqueue: enqueue() or plain(self, lambda: None))


def with_a_batch_that_ends_before_its_calls():
    from orch.torch.gpu import GpuCalls
    from orch.torch.work import InStreamOrder

    plain = GpuCalls.in_order

    def in_order(self, enqueue):
        work = plain(self, enqueue)
        return work if torch.cuda.is_current_stream_capturing() else InStreamOrder()

    return patch.object(GpuCalls, "in_order", in_order)


def until_a_program_is_wrong(rank, mutation):
    """Calls that are out of order can also deadlock. A program takes under a second, once it is compiled."""
    runner = Runner("orch", start(), ordinary)
    with mutation():
        for seed in range(2000, 2100):
            faulthandler.dump_traceback_later(15, exit=True)
            assert not list(wrong_seeds(runner, [seed])), f"the program {seed} is wrong"
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize(
    "mutation",
    [
        without_the_order_of_eager_calls,
        without_the_wait_at_the_start_of_a_graph,
        without_the_record_at_the_end_of_a_graph,
        without_the_order_of_streams_within_a_graph,
        with_nccl_on_its_own_stream,
        with_sends_outside_the_order,
        with_a_batch_that_ends_before_its_calls,
    ],
)
def test_the_programs_fail_without_any_one_part_of_the_order(mutation):
    found = outcomes(2, until_a_program_is_wrong, mutation, grace_seconds=0)
    signs = ("is wrong", "Every rank must make the same calls", "Timeout (0:00:15)")
    assert any(sign in f"{each.error}{each.output}" for each in found for sign in signs), found
