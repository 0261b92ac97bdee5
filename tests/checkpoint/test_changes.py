"""What the loop changed on a model or an optimizer comes back, and what the script sets stays the script's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from samestep import optim
from tests.checkpoint.job import Job, Net, assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Staged(Net):
    """Its first layer starts frozen."""

    def __init__(self):
        super().__init__(40)
        self.blocks[0].requires_grad_(False)
        self.activation, self.temperature, self.weights = F.relu, 1.0, {"output": 1}
        self.register_buffer("shift", torch.zeros(3), persistent=False)

    def forward(self, x):
        return super().forward(self.activation(x)) * self.weights["output"] / self.temperature + self.shift


def head_only(kind, parameters):
    return kind([parameter for parameter in parameters if parameter.requires_grad], lr=0.01)


def add_first_layer(job, **options):
    job.model.blocks[0].requires_grad_()
    job.optimizer.add_param_group({"params": list(job.model.blocks[0].parameters()), "lr": 0.003, **options})


def extend_the_group(job):
    job.model.blocks[0].requires_grad_()
    job.optimizer.param_groups[0]["params"] += job.model.blocks[0].parameters()


GROWING = {"optimizer": partial(head_only, optim.AdamW), "schedule": None}
GROWING_TORCH = {"optimizer": partial(head_only, torch.optim.Adam), "schedule": None}
CHANGES = {
    "unfreeze": (lambda job: job.model.blocks[0].requires_grad_(), {}),
    "freeze": (lambda job: job.model.blocks[3].requires_grad_(False), {}),
    "eval-mode": (lambda job: job.model.blocks[2].eval(), {}),
    "all-in-eval-mode": (lambda job: job.model.eval(), {}),
    "dropout": (lambda job: setattr(job.model.blocks[2], "p", 0.5), {}),
    "attribute": (lambda job: setattr(job.model, "temperature", 2.0), {}),
    "dict-attribute": (lambda job: job.model.weights.update(output=3), {}),
    "unsaved-buffer": (lambda job: job.model.shift.data.add_(torch.arange(3.0)), {}),
    "new-group": (partial(add_first_layer, state_dtype=torch.int8), GROWING),
    "new-torch-group": (add_first_layer, GROWING_TORCH),
    "longer-group": (extend_the_group, GROWING_TORCH),
}


def changing(directory, steps, case, **options):
    change, own_options = CHANGES[case]
    job = Job(model=Staged, **own_options, **options)
    job = job.resume(directory) if directory else job
    return job.train(steps, lambda step: step.index == 1 and change(job)).state()


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_in_the_loop_comes_back_at_every_resume(tmp_path, case):
    for stop in (3, 4):
        changing(tmp_path, stop, case)
    assert_same(changing(tmp_path, 6, case), changing(None, 6, case))


def broken_and_unbroken(directory, strategy):
    for case in ("unfreeze", "eval-mode", "new-group", "new-torch-group"):
        changing(directory / case, 3, case, strategy=strategy)
        assert_same(changing(directory / case, 5, case, strategy=strategy), changing(None, 5, case, strategy=strategy))
    in_two_stages(directory / "stages", 3, strategy=strategy)
    expected = in_two_stages(None, 5, strategy=strategy)
    assert_same(in_two_stages(directory / "stages", 5, strategy=strategy), expected)


@pytest.mark.parametrize("strategy", ["zero", "fsdp", None])
@pytest.mark.every(2)
def test_changes_come_back_under_each_strategy(pool, tmp_path, strategy):
    pool(2, broken_and_unbroken, tmp_path, strategy)


def test_what_the_script_now_sets_stays_the_scripts(tmp_path):
    def after_step(step):
        job.model.temperature, job.model.blocks[2].p = 2.0, 0.5

    job = Job(model=Staged).resume(tmp_path)
    job.model.gain.requires_grad_(False)
    job.train(2, after_step)

    job = Job(model=Staged)
    job.model.blocks[0].requires_grad_()
    job.model.temperature = 7.0
    job.resume(tmp_path).model.blocks[3].requires_grad_(False)
    job.train(3)
    frozen = [name for name, parameter in job.model.named_parameters() if not parameter.requires_grad]
    assert frozen == ["blocks.3.weight", "blocks.3.bias"]
    assert (job.model.temperature, job.model.blocks[2].p) == (7.0, 0.5)


def set_up_after_the_resume(directory, steps):
    job = Job()
    job = job.resume(directory) if directory else job
    job.model.train().blocks[0].requires_grad_(False)

    def after_step(step):
        if step.index == 1:
            job.model.requires_grad_().blocks[2].eval()

    return job.train(steps, after_step).state()


def test_lines_between_the_resume_and_the_loop_do_not_undo_the_loops_changes(tmp_path):
    for stop in (3, 4):
        set_up_after_the_resume(tmp_path, stop)
    assert_same(set_up_after_the_resume(tmp_path, 6), set_up_after_the_resume(None, 6))


def in_two_stages(directory, steps, *, skips_the_first=False, **options):
    job = Job(model=Staged, **GROWING, **options)
    job = job.resume(directory) if directory else job
    if not (skips_the_first and job.first > 2):
        job.train(min(steps, 2))
        if steps <= 2:
            return None
        add_first_layer(job)
        job.model.temperature *= 2
    return job.train(steps, lambda step: step.index == 2 and job.optimizer.param_groups[1].update(lr=0.1)).state()


@pytest.mark.parametrize("skips_the_first", [False, True])
def test_a_script_that_adds_a_group_between_two_loops_resumes_in_either(tmp_path, skips_the_first):
    for stop in (1, 2, 3, 4):
        in_two_stages(tmp_path, stop, skips_the_first=skips_the_first)
    assert_same(in_two_stages(tmp_path, 6, skips_the_first=skips_the_first), in_two_stages(None, 6))


@pytest.mark.parametrize("case", ["unfreeze", "new-group", "unsaved-buffer"])
def test_loading_an_earlier_step_takes_the_loops_changes_back(tmp_path, case):
    change, options = CHANGES[case]
    job = Job(model=Staged, **options).resume(tmp_path, every=1, keep=None)
    job.train(4, lambda step: step.index == 1 and change(job))
    job.engine.load(tmp_path / "step-00000001", extra=job.extra)
    assert_same(job.train(6, lambda step: step.index == 1 and change(job)).state(), changing(None, 6, case))


def test_a_load_leaves_what_the_script_has_just_set(tmp_path):
    job = Job(model=Staged, **GROWING).resume(tmp_path).train(2)
    job.model.eval().blocks[0].requires_grad_()
    job.engine.load(tmp_path, extra=job.extra)
    assert job.model.blocks[0].weight.requires_grad
    assert not job.model.blocks[2].training
    add_first_layer(job)
    with pytest.raises(ValueError, match="has 2 param groups here and 1 in the checkpoint"):
        job.engine.load(tmp_path, extra=job.extra)


def test_a_save_during_an_evaluation_does_not_store_eval_mode(tmp_path):
    def evaluate(step):
        job.model.eval()
        job.engine.save(tmp_path / "best", extra=job.extra)
        job.model.train()

    job = Job().resume(tmp_path / "run")
    job.train(2, evaluate)
    other = Job()
    other.engine.load(tmp_path / "best", extra=other.extra)
    assert_same(other.train(4).state(), Job().train(4).state())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model, "activation", F.silu), "model.activation"),
        (lambda model: model.blocks.__setitem__(1, nn.GELU()), "model.blocks.1"),
    ],
)
def test_a_change_that_cannot_be_stored_is_told_of_at_the_save_and_at_the_resume(tmp_path, change, name):
    job = Job(model=Staged).resume(tmp_path)
    with pytest.warns(UserWarning, match=f"the loop has replaced {name} with"):
        job.train(2, lambda step: change(job.model))
    with pytest.warns(UserWarning, match=f"the loop has replaced {name} with"):
        Job(model=Staged).resume(tmp_path)


class Caching(Net):
    """Keeps what its forward pass has made, in the ways that models do."""

    def __init__(self):
        super().__init__()
        self.blocks[0] = nn.utils.spectral_norm(self.blocks[0])
        self.rnn = nn.GRU(3, 3)
        self.is_built, self.scale, self.outputs = False, None, []

    def forward(self, x):
        if not self.is_built:
            self.is_built, self.scale = True, partial(torch.mul, 2)
        self.outputs[:] = [self.scale(super().forward(x))]
        return self.rnn(self.outputs[0])[0]


def test_caches_neither_warn_nor_come_back_in_part(tmp_path):
    def train(directory, steps):
        job = Job(model=Caching).resume(directory)

        def evaluate(step):
            with torch.no_grad():
                job.model(torch.ones(1, 6))

        return job.train(steps, evaluate).state()

    train(tmp_path / "broken", 2)
    assert_same(train(tmp_path / "broken", 4), train(tmp_path / "unbroken", 4))


class HookingItself(Net):
    """As a transformers model does, the first time that it is asked for its hidden states."""

    def __init__(self):
        super().__init__(40)
        self._is_hooked = self.is_halved = False

    def forward(self, x):
        if not self._is_hooked:
            self.blocks[0].register_forward_hook(lambda module, args, output: 2 * output)
            self._is_hooked = True
        return super().forward(x)


def test_a_flag_for_hooks_that_cannot_come_back_does_not_either(tmp_path):
    def train(directory, steps):
        return Job(model=HookingItself).resume(directory).train(steps).state()

    train(tmp_path / "broken", 2)
    assert_same(train(tmp_path / "broken", 4), train(tmp_path / "unbroken", 4))
    job = Job(model=HookingItself).resume(tmp_path / "told")
    with pytest.warns(UserWarning, match="is_halved .* along with hooks"):
        job.train(2, lambda step: setattr(job.model, "is_halved", True))
