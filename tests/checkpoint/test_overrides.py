import math
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from samestep.optim import AdamW
from tests.checkpoint.job import Job, assert_same, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

faster = partial(AdamW, lr=0.03)


def warm_up_then_cosine(length, optimizer):
    return SequentialLR(optimizer, [LinearLR(optimizer), CosineAnnealingLR(optimizer, length)], [2])


def test_a_changed_lr_or_length_is_named_on_every_resume_and_the_stored_one_holds(tmp_path):
    run(tmp_path, 3)
    changed = {"optimizer": faster, "schedule": partial(CosineAnnealingLR, T_max=40)}
    for steps in (5, 7):
        with pytest.warns(UserWarning, match=r"lr is 0.03 here and was 0.01; scheduler.T_max is 40 .*overrides="):
            state = run(tmp_path, steps, **changed)
    assert_same(state, run(None, 7))


def test_the_overrides_that_the_warning_suggests_put_the_script_in_force(tmp_path):
    run(tmp_path, 3, schedule=partial(warm_up_then_cosine, 20))
    changed = {"optimizer": faster, "schedule": partial(warm_up_then_cosine, 40)}
    with pytest.warns(UserWarning, match="T_max is 40") as caught:
        Job(**changed).resume(tmp_path)
    job = Job(**changed).resume(tmp_path, overrides=eval(str(caught[0].message).partition("overrides=")[2])).train(4)
    assert (job.scheduler._schedulers[1].T_max, job.scheduler._schedulers[1].base_lrs) == (40, [0.03])
    Job(**changed).resume(tmp_path)  # They are stored now, so there is no warning.


def test_an_lr_override_rescales_the_schedule(tmp_path):
    run(tmp_path, 3)
    job = Job(optimizer=faster).resume(tmp_path, overrides={"lr": 0.03, "betas": [0.8, 0.9]}).train(6)
    assert job.optimizer.param_groups[0]["lr"] == pytest.approx(0.03 * (1 + math.cos(math.pi * 6 / 20)) / 2)
    assert job.optimizer.param_groups[0]["betas"] == (0.8, 0.9)


def test_an_override_left_in_the_script_is_not_applied_again(tmp_path):
    run(tmp_path, 2, schedule=None)
    job = Job(schedule=None).resume(tmp_path, overrides={"lr": 0.5})
    assert job.optimizer.param_groups[0]["lr"] == 0.5
    job.train(3, lambda step: job.optimizer.set_lr(0.25))
    assert Job(schedule=None).resume(tmp_path, overrides={"lr": 0.5}).optimizer.param_groups[0]["lr"] == 0.25


def two_groups(rate, parameters):
    first, *rest = parameters
    return torch.optim.SGD([{"params": [first], "lr": rate}, {"params": rest}], lr=0.1)


def test_one_groups_lr_is_noticed_and_overridden(tmp_path):
    run(tmp_path, 2, optimizer=partial(two_groups, 0.2), schedule=None)
    changed = partial(Job, optimizer=partial(two_groups, 0.3), schedule=None)
    with pytest.warns(UserWarning, match=r"lr is \[0.3, 0.1\] here and was \[0.2, 0.1\]"):
        changed().resume(tmp_path)
    job = changed().resume(tmp_path, overrides={"lr": [0.3, 0.1]})
    assert [group["lr"] for group in job.optimizer.param_groups] == [0.3, 0.1]


def test_load_warns_and_overrides_too(tmp_path):
    job = Job().train(3)
    job.engine.save(tmp_path, extra=job.extra)
    job.engine.load(tmp_path, extra=job.extra)
    other = Job(optimizer=faster)
    with pytest.warns(UserWarning, match="lr is 0.03 here and was 0.01"):
        other.engine.load(tmp_path, extra=other.extra, overrides={"weight_decay": 0.5})
    assert other.optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learning_rate": 1}, "no optimizer has a hyperparameter 'learning_rate'"),
        ({"scheduler": {"Tmax": 1}}, "scheduler has no Tmax; it has .*T_max"),
        ({"lr": [1, 2]}, "2 values for 1 param groups"),
        ({"lr": -1}, "must not be negative"),
    ],
)
def test_a_wrong_override_is_refused(tmp_path, overrides, message):
    run(tmp_path, 1)
    with pytest.raises(ValueError, match=message):
        Job().resume(tmp_path, overrides=overrides)


def test_a_changed_precision_or_a_forgotten_extra_is_named(tmp_path):
    run(tmp_path, 1)
    with pytest.warns(UserWarning, match="precision is 'bf16' and was 'fp32'"):
        Job(precision="bf16").resume(tmp_path)
    with pytest.warns(UserWarning, match="extra: the script lacks scheduler"):
        Job(schedule=None).resume(tmp_path)


def test_state_moves_between_formats_and_to_torch_unless_torch_would_misread_it(tmp_path):
    state = run(tmp_path, 2)
    moments = Job(optimizer=partial(torch.optim.AdamW, lr=0.01)).resume(tmp_path).state()["optimizer"]
    assert_same(moments[0]["exp_avg_sq"], state["optimizer"][0]["exp_avg_sq"])
    with pytest.warns(UserWarning, match="state_dtype is torch.int8 and was torch.float32"):
        run(tmp_path, 3, optimizer=partial(AdamW, lr=0.01, state_dtype=torch.int8))
    with pytest.raises(ValueError, match=r"stored as torch\.int8, which only samestep's AdamW reads"):
        Job(optimizer=partial(torch.optim.AdamW, lr=0.01)).resume(tmp_path)
