"""Which back end runs a kernel. The compiled ones are modules with `Launch` and `describe`, loaded at first use."""

import importlib
import importlib.util
from functools import cache
from types import ModuleType

import torch

BACKENDS = (None, "reference", "triton")


@cache
def _suits_triton(device: torch.device) -> bool:
    return importlib.util.find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (7, 0)


def compiled_backend(device: torch.device, backend: str | None = None) -> ModuleType | None:
    """The module whose kernels run on this device, or `None` for the reference."""
    if backend == "triton" or (backend is None and device.type == "cuda" and _suits_triton(device)):
        return importlib.import_module("samestep.kernels.gpu")
    if backend is None and device.type == "cpu":
        return importlib.import_module("samestep.kernels.cpu")
    return None


def describe(device: torch.device | str) -> str:
    """A few words on which kernel runs on this device."""
    device = torch.device(device)
    module = compiled_backend(device)
    return "plain torch reference" if module is None else module.describe(device)
