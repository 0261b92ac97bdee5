"""The `memory` and `startup` suites of optimizers.py. Each measurement has a new process to itself."""

import ctypes
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from model_shapes import parameters
from timing import print_table

FORMATS = {
    "torch fused, fp32": (torch.float32, None),
    "fp32": (torch.float32, {}),
    "fp32 weights, bf16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "fp32 weights, int8 state": (torch.float32, {"state_dtype": torch.int8}),
    "bf16 weights, 32 bits, bf16 state": (torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "bf16 weights, 24 bits, int8 state": (torch.bfloat16, {"state_dtype": torch.int8, "master_bits": 24}),
    "bf16 weights, 16 bits, int8 state": (torch.bfloat16, {"state_dtype": torch.int8, "master_bits": 16}),
}


def in_new_process(function: Callable, *args: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def start_peak(device: torch.device) -> int:
    """Resets the high-water mark, and returns the bytes in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak(device)


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _memory(name: str, shapes: str, device: torch.device) -> tuple[float, float]:
    """Bytes for each parameter: in the tensors, and at the process's peak over the first three steps."""
    from samestep.optim import AdamW

    dtype, options = FORMATS[name]

    def build(params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(params, fused=True) if options is None else AdamW(params, max_grad_norm=1.0, **options)

    # A step on other tensors first, so that loading code is not counted.
    build(parameters("small", dtype, device)[:2]).step()
    before = start_peak(device)
    params = parameters(shapes, dtype, device)
    optimizer = build(params)
    start_peak(device)
    for _ in range(3):
        optimizer.step()
    state = [tensor for values in optimizer.state.values() for tensor in values.values()]
    count = sum(param.numel() for param in params)
    held = sum(tensor.nbytes for tensor in (*params, *(param.grad for param in params), *state))
    return held / count, (peak(device) - before) / count


def print_memory(shapes: str, device: torch.device) -> None:
    print("### memory: AdamW, bytes for each parameter in weights, gradients and state\n")
    if device.type == "cpu" and not Path("/proc/self/clear_refs").exists():
        print("Peak memory is measured on Linux only.\n")
        return
    sizes = {name: in_new_process(_memory, name, shapes, device) for name in FORMATS}
    rows = [(name, f"{held:.3f}", f"{most:.3f}", f"{most / held - 1:+.1%}") for name, (held, most) in sizes.items()]
    print_table(("", "held", "at the peak", "peak over held"), rows)


_STARTUP = """
import sys, time, torch
start = time.perf_counter()
import samestep, samestep.optim
imported = time.perf_counter() - start
param = torch.nn.Parameter(torch.ones(32, 32, device=sys.argv[1]))
param.grad = torch.ones_like(param)
optimizer = samestep.optim.AdamW([param], max_grad_norm=1.0)
start = time.perf_counter()
optimizer.step()
print(f"{imported:.3f} {time.perf_counter() - start:.3f}")
"""


def print_startup(shapes: str, device: torch.device) -> None:
    print("### startup: seconds\n")
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"SAMESTEP_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", _STARTUP, str(device)]
        rows = [
            (name, *subprocess.check_output(command, env=environment, text=True).split())
            for name in ("empty cache", "filled cache")
        ]
    print_table(("", "import after torch", "first AdamW step with clipping"), rows)
