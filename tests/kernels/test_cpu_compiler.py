"""The cache of compiled kernels on disk."""

import os
import subprocess
import sys

import pytest
import torch

from samestep.kernels import cpu, cpu_compiler
from samestep.kernels.formats import Plain
from samestep.kernels.kernel import Kernel
from samestep.kernels.plan import Job, Plan
from samestep.kernels.rules import Rule


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu, "_library", cpu._library.__wrapped__)
    return tmp_path / "cache"


def tripled(times=3.0):
    rule = Rule(lambda ops, h, x: {"x": x["x"] * times}, advances=False, stateless=True)
    tensors = [torch.ones(5)]
    Plan([Job(Kernel(rule, (("x", Plain(torch.float32)),)), [0])], tensors).run(tensors, {})
    return tensors[0][0].item()


def test_a_second_process_compiles_nothing(cache):
    code = """if True:
        import torch
        from samestep.kernels import cpu_compiler, norm
        compiled, compile = [], cpu_compiler._compile
        cpu_compiler._compile = lambda source: compiled.append(source) or compile(source)
        print(norm.sum_of_squares([torch.ones(9)]).item(), bool(compiled))
    """
    outputs = [
        subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert outputs == ["9.0 True\n", "9.0 False\n"]


def test_an_edited_rule_is_compiled_again(cache, monkeypatch):
    assert (tripled(), tripled(4.0)) == (3, 4)
    monkeypatch.setattr(cpu_compiler, "_compile", None)
    assert (tripled(), tripled(4.0)) == (3, 4)


def test_a_damaged_file_is_replaced(cache):
    tripled()
    whole = {path: path.read_bytes() for path in cache.iterdir()}
    for path, content in whole.items():
        path.write_bytes(content[:-100])
    assert tripled() == 3
    assert any(path.read_bytes() == content for path, content in whole.items())


def test_kernels_work_with_nowhere_to_write(cache):
    cache.write_text("a file where the directory should be")
    assert tripled() == 3
