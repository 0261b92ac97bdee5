"""What the script holds stays alive across a load, and its schedulers are not forgotten."""

from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LinearLR, SequentialLR, StepLR

from tests.checkpoint.job import Job, Net, assert_same, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def holding_references(directory, steps):
    """Returns what the script itself holds, and the one entry that the loop replaces."""
    job = Job()
    teacher = Net()
    teacher.twin = teacher.gain
    losses, recent, seen, counts, by_kind = [], deque(maxlen=3), set(), Counter(a=1), defaultdict(list, x=[])
    xs, total, array, flat = by_kind["x"], torch.zeros(()), np.zeros(2), torch.zeros(4)
    job.extra |= {
        "nested": {"in": {"losses": losses}, "pair": (recent, [seen, counts]), "kinds": by_kind, "again": losses},
        "numbers": {"total": total, "array": array, "left": flat[:2], "right": flat[2:]},
        "best_ema": teacher.state_dict(),
        "ema": teacher.state_dict(),
    }

    def after_step(step):
        loss = job.log["losses"][-1]
        for sequence in (losses, recent, xs):
            sequence.append(loss)
        seen.add(step.index)
        counts["a"] += 1
        for number in (total, array, flat):
            number += loss
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), job.model.parameters(), strict=True):
                average.lerp_(weight, 0.5)
        if step.index == 1:
            job.extra["best_ema"].update({key: value.clone() for key, value in teacher.state_dict().items()})

    (job.resume(directory) if directory else job).train(steps, after_step)
    assert job.extra["nested"]["again"] is losses
    weights = [dict(teacher.state_dict()), dict(job.extra["best_ema"])]
    return [losses, recent, sorted(seen), dict(counts), xs, total, array, flat, weights]


def test_references_into_extra_stay_alive(tmp_path):
    holding_references(tmp_path, 3)
    assert_same(holding_references(tmp_path, 10), holding_references(None, 10))


def keeping_the_best(directory, steps, **options):
    job = Job(**options)
    zero, empty, other = torch.zeros(2), [], Net()
    kept = {"a": zero, "b": zero, "wide": torch.zeros(1).expand(3), "first": empty, "second": empty}
    job.extra |= {"best": job.model.state_dict(), "kept": kept, "other": other, "its_best": other.state_dict()}

    def after_step(step):
        other.gain.data += 1
        if step.index == 1:
            job.extra["best"].update({key: value.clone() for key, value in job.model.state_dict().items()})
            job.extra["its_best"]["gain"] = other.gain.detach().clone()
            kept.update(a=zero + 1, b=zero + 1, wide=torch.arange(3.0), first=[1], second=[2])
        if step.index > 3:
            kept["b"] += 1

    (job.resume(directory) if directory else job).train(steps, after_step)
    best = {key: getattr(value, "to_local", value.clone)() for key, value in job.extra["best"].items()}
    return job.state(), best, kept, other.gain.detach(), job.extra["its_best"]["gain"]


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "fsdp")])
def test_what_shares_memory_with_a_model_or_another_entry_is_replaced(pool, tmp_path, workers, strategy):
    pool(workers, keeping_the_best, tmp_path, 3, strategy=strategy)
    expected = pool(workers, keeping_the_best, None, 6, strategy=strategy)
    assert_same(pool(workers, keeping_the_best, tmp_path, 6, strategy=strategy), expected)


def test_save_and_load_take_the_schedulers_along_and_tell_of_the_rest(tmp_path):
    job = Job().resume(tmp_path / "run").train(3)
    job.engine.save(tmp_path / "best")
    job.train(6)
    with pytest.warns(UserWarning, match="has left log of engine.checkpoint's extra"):
        job.engine.load(tmp_path / "best")
    assert len(job.log["losses"]) == 6
    job.engine.load(tmp_path / "best", extra={})
    assert_same(job.train(9).state()["model"], run(None, 9)["model"])


def test_a_scheduler_in_no_extra_is_told_of_at_the_first_save_and_at_a_resume(tmp_path):
    for steps in (2, 4):
        job = Job()
        del job.extra["scheduler"]
        with pytest.warns(UserWarning, match=r"scheduler \(CosineAnnealingLR\) is in no extra") as caught:
            job.resume(tmp_path, every=1).train(steps)
        assert len(caught) == 1
    with pytest.warns(UserWarning, match="is in no extra"):
        job.engine.load(tmp_path, extra=job.extra)


def test_a_scheduler_built_after_the_resume_is_told_of_unless_it_knows_the_step(tmp_path):
    def train(steps, knows):
        job = Job(schedule=None).resume(tmp_path)
        job.scheduler = StepLR(job.optimizer, 2, last_epoch=job.first - 1 if knows else -1)
        job.train(steps)

    train(2, knows=True)
    train(3, knows=True)
    with pytest.warns(UserWarning, match=r"scheduler \(StepLR\) is in no extra"):
        train(4, knows=False)


class Trainer:
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def state_dict(self):
        return {"inner": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.scheduler.load_state_dict(state["inner"])


def test_schedulers_that_are_saved_inside_something_else_are_not_told_of(tmp_path):
    for steps in (2, 4):
        job = Job(schedule=lambda o: SequentialLR(o, [LinearLR(o), StepLR(o, 2)], [3]))
        job.extra["scheduler"] = Trainer(job.scheduler)
        job.resume(tmp_path).train(steps)
    assert job.scheduler.last_epoch == 4
