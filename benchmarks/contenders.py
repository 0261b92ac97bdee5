"""How the optimizer benchmarks build their contenders, on any device."""

import contextlib
import importlib
import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from samestep import optim

Params = list[torch.nn.Parameter]
Step = Callable[[], object]


class Contender(NamedTuple):
    build: Callable[[Params], Step]
    moved: float | None = None
    """The bytes that it must move for each parameter."""
    dtype: torch.dtype = torch.float32


def plain(cls, **options) -> Callable[[Params], Step]:
    return lambda params: cls(params, **options).step


def peer(path: str, **options) -> Callable[[Params], Step]:
    module, _, name = path.rpartition(".")
    return lambda params: getattr(importlib.import_module(module), name)(params, **options).step


def compiled(cls, **options) -> Callable[[Params], Step]:
    return lambda params: torch.compile(cls(params, **options).step)


def torch_clipped(params: Params) -> Step:
    """`unscale_`, `clip_grad_norm_` and the fused step. A scale of 1 and a high limit keep the gradients' size."""
    optimizer = torch.optim.AdamW(params, fused=True)
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=1.0, growth_interval=1 << 30)
    scaler.scale(params[0].new_zeros(()))

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1e6, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return step


def ours_clipped(params: Params) -> Step:
    return partial(optim.AdamW(params, max_grad_norm=1.0).step, scale=1024.0)


def warmed_up(contenders: dict[str, Contender], params: dict[torch.dtype, Params]) -> dict[str, Step]:
    """The steps of those that run here. The others are named."""
    steps = {}
    for name, contender in contenders.items():
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                step = contender.build(params[contender.dtype])
                # On a CPU our kernels try their tunings during the first few steps.
                for _ in range(8 if name.startswith("samestep") else 2):
                    step()
            steps[name] = step
        except Exception as error:
            if name.startswith("samestep"):
                raise
            print(f"{name} does not run here: {type(error).__name__}: {str(error).strip().splitlines()[0]}\n")
    return steps
