"""How a CPU kernel chooses its way through memory, and that no choice changes a result."""

import random

import pytest
import torch

from samestep.kernels import cpu, cpu_compiler, cpu_tuning
from samestep.kernels.cpu_tuning import ROUNDS, TUNINGS, Trial
from tests.optim.problems import build, snapshot, train

# Made-up times by `together` and by `prefetch`: one kind of core gains from more streams, and the other loses.
MACHINES = {
    "many streams": ({1: 1.25, 2: 1.08, 3: 1.0}, {0: 1.2, 256: 1.0, 1024: 1.05}),
    "one stream": ({1: 1.0, 2: 1.03, 3: 1.28}, {0: 1.04, 256: 1.06, 1024: 1.0}),
}
SHAPES = [(3, 100_000), (700, 147), (0,), (1, 6 * 2048 + 1), (5,), (600, 512)]


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """No verdict is known, and small tensors are worth one."""
    monkeypatch.setenv("SAMESTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "WORTH_TUNING", 1)
    monkeypatch.setattr(cpu, "_SLICE", 1 << 16)
    monkeypatch.setattr(cpu_tuning, "ROUNDS", 2)
    cpu.trial.cache_clear()
    yield
    cpu.trial.cache_clear()


@pytest.mark.parametrize("machine", MACHINES)
def test_the_choice_is_within_3_percent_of_the_best_on_a_noisy_machine(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE_DIR", str(tmp_path))
    by_streams, by_prefetch = MACHINES[machine]
    true = {tuning: by_streams[tuning.together] * by_prefetch[tuning.prefetch] for tuning in TUNINGS}
    for seed in range(30):
        noise, search, drift = random.Random(seed), Trial(f"kernel {seed}", 2), 1.0
        for _ in range(ROUNDS * len(TUNINGS)):
            assert search.verdict is None
            drift *= noise.gauss(1, 0.01)
            interrupted = 5 if noise.random() < 0.1 else 1
            tuning = search.next()
            search.record(tuning, true[tuning] * drift * noise.gauss(1, 0.03) * interrupted)
        assert true[search.verdict] <= 1.031 * min(true.values())


def test_a_verdict_is_remembered_for_its_kernel_threads_and_processor(fresh, monkeypatch):
    search = Trial("kernel", 2)
    while search.verdict is None:
        search.record(tuning := search.next(), 1 if tuning == TUNINGS[3] else 2)
    assert Trial("kernel", 2).verdict == TUNINGS[3]
    assert Trial("kernel", 4).verdict is Trial("another", 2).verdict is None
    monkeypatch.setattr(cpu_compiler, "_processor", lambda: ("another", ""))
    assert Trial("kernel", 2).verdict is None


@pytest.mark.parametrize(("rule", "format"), [("adamw", "bf16-fp16"), ("lamb", "fp32"), ("lamb", "bf16+8-int8")])
def test_every_tuning_and_the_search_give_the_same_bytes_and_sums(rule, format, fresh, monkeypatch):
    call = cpu.Launch.__call__

    def run(steps=2):
        sums = []
        monkeypatch.setattr(cpu.Launch, "__call__", lambda *args: sums.append(call(*args).clone()) or sums[-1])
        return snapshot(train(build(rule, format, SHAPES), steps)), [each.tolist() for each in sums]

    torch.set_num_threads(2)
    while_searching = run()
    for tuning in TUNINGS:
        monkeypatch.setattr(cpu_tuning, "forced", tuning)
        assert run() == while_searching


def test_real_steps_reach_a_verdict_without_compiling_again_and_then_keep_to_it(fresh, monkeypatch):
    torch.set_num_threads(1)
    optimizer, used, run_until = train(build("adamw", shapes=SHAPES), 1), [], cpu.Launch._run_until
    monkeypatch.setattr(cpu_compiler, "Library", None)
    monkeypatch.setattr(cpu.Launch, "_run_until", lambda *args: used.append(args[2]) or run_until(*args))
    train(optimizer, 8)
    assert set(used) == set(TUNINGS)
    cpu.trial.cache_clear()
    used.clear()
    train(optimizer, 3)
    assert len(used) == 3 and len(set(used)) == 1


def test_ctrl_c_during_the_search_leaves_a_whole_step(fresh, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    expected = snapshot(train(build("adamw", shapes=SHAPES, backend="reference"), 2))
    optimizer = train(build("adamw", shapes=SHAPES), 1)
    monkeypatch.setattr(Trial, "record", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, range(1, 2))
    assert snapshot(optimizer) == expected
