"""A loop drawn from the menu, killed and resumed in another way, gives one unbroken worker's result or is told why not.

For a long round, or one loop: SAMESTEP_TEST_LOOPS=100-500 pytest tests/training/test_drawn_loops.py
"""

import pytest

from tests.training import menu
from tests.training.judging import SEEDS, judge, outcomes_of
from tests.training.menu import Outcome, Start


@pytest.fixture(scope="module")
def outcomes(pool, tmp_path_factory):
    return outcomes_of([menu.draw(seed) for seed in SEEDS], pool, tmp_path_factory.mktemp("loops"))


@pytest.mark.timeout(600 + 5 * len(SEEDS))
@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_loop_is_right_or_told(outcomes, seed):
    loop = menu.draw(seed)
    print(loop)
    print(judge(loop, outcomes[seed]))


@pytest.mark.parametrize("bitwise", [False, True])
def test_a_quiet_difference_and_a_needless_warning_would_be_noticed(bitwise):
    loop = menu.draw(0)._replace(hazard=None, bitwise=bitwise, precision="fp32", optimizer="SGD", clip_norm=0.01)
    right, wrong = (menu.run(each, Start()) for each in (loop, loop._replace(clip_norm=0.0101)))
    assert judge(loop, [[right], [Outcome([])], [right]]) == "right"
    for hazard in (None, "break"):
        with pytest.raises(AssertionError, match="differ; it was told"):
            judge(loop._replace(hazard=hazard), [[right], [Outcome([])], [wrong]])
    with pytest.raises(AssertionError, match="beware"):
        judge(loop, [[right], [Outcome(["beware"])], [right]])
