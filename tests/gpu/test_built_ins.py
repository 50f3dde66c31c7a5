import pytest

import orch
from orch.settings import Settings
from tests.support.in_process import measure_in_process
from tests.support.samples import BUILT_INS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("collective", "algo"), BUILT_INS)
@pytest.mark.parametrize("ranks", [2, 3, 6, 8, 16])
def test_every_built_in_is_right(collective, algo, ranks):
    plan = orch.new_plan(collective, ranks, algo)
    assert measure_in_process(plan, [3 << 18], Settings(iters=2, warmup=0), "cuda")[0].fault == ""


@pytest.mark.parametrize("algo", ["ring", "twoshot"])
def test_sixty_four_ranks_share_one_gpu(algo):
    plan = orch.new_plan("allreduce", 64, algo)
    assert measure_in_process(plan, [100_002], Settings(iters=2, warmup=0), "cuda")[0].fault == ""
