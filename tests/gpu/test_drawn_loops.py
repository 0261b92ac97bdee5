"""The loops of tests/training/test_drawn_loops.py, on GPUs and over NCCL."""

import pytest

from tests.training import menu
from tests.training.judging import SEEDS, judge, outcomes_of

pytestmark = pytest.mark.gpu

LOOPS = {seed: menu.draw(seed)._replace(device="cuda") for seed in SEEDS}


@pytest.fixture(scope="module")
def outcomes(nccl, tmp_path_factory):
    return outcomes_of(LOOPS.values(), nccl, tmp_path_factory.mktemp("loops"))


@pytest.mark.timeout(600 + 5 * len(SEEDS))
@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_loop_is_right_or_told(outcomes, seed):
    print(LOOPS[seed])
    print(judge(LOOPS[seed], outcomes[seed]))
