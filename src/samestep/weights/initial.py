"""`init=`: first values for meta parameters, made one block at a time and alike on any number of workers.

While a block is initialised, its parameters are whole and on the CPU, and all others are on the meta device, where
writing to them does nothing and draws no random number. The modules above the block are visited with it, since a
parent may set its children's weights.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.layout import plain_key
from samestep.checkpoint.meter import Meter
from samestep.data.seeds import Generators
from samestep.parallel.blocks import blocks_of
from samestep.torch_private import INITIALISERS
from samestep.weights.empty import Place, blank_like, places_of, put
from samestep.weights.naming import adapters_of

Init = Callable[[nn.Module], object]


def initial_rows(
    model: nn.Module,
    name: str,
    wanted: dict[Tensor, range],
    init: Init | bool,
    generators: Generators,
    meter: Meter,
) -> dict[Tensor, Tensor]:
    """The `wanted` rows of those parameters that `init` fills completely. The model is left as it was."""
    places, paths = places_of(model), {module: plain_key(model, path) for path, module in model.named_modules()}
    inside = {module: set(module.parameters()) for module in _children_first(model)}
    passes = [init] if callable(init) else _own_passes(model)
    left, result = dict(wanted), {}
    with _without_values(model, places), generators.borrowed(), torch.no_grad():
        for block in [*blocks_of(model, None), model]:
            own = [parameter for parameter in left if parameter in inside[block]]
            for parameter in own:
                whole = torch.zeros(parameter.shape, dtype=parameter.dtype, device="cpu")
                whole = whole.fill_(torch.nan) if whole.is_floating_point() or whole.is_complex() else whole
                put(nn.Parameter(whole, parameter.requires_grad), places[parameter])
            modules = [module for module, parameters in inside.items() if not parameters.isdisjoint(own)]
            for number, action in enumerate(passes):
                for module in modules:
                    generators.visit(f"init {name} {paths[block]} {paths[module]}", number)
                    action(module)
            for parameter in own:
                whole, rows = getattr(*places[parameter][0]).detach(), left.pop(parameter)
                if whole.shape == parameter.shape and not whole.is_meta and not whole.isnan().any():
                    is_cut = whole.ndim and len(rows) < len(whole)
                    result[parameter] = whole[rows.start : rows.stop].clone() if is_cut else whole
                put(parameter, places[parameter])
                meter.add(whole.nbytes)
    return result


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


@contextmanager
def _without_values(model: nn.Module, places: dict[Tensor, list[Place]]) -> Iterator[None]:
    """Keeps the parameters and buffers that have values out of reach."""
    buffers = [(module, *pair) for module in model.modules() for pair in module.named_buffers(recurse=False)]
    try:
        for parameter in (each for each in places if not each.is_meta):
            put(blank_like(parameter, "meta"), places[parameter])
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        yield
    finally:
        for parameter, own in places.items():
            put(parameter, own)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


def _own_passes(model: nn.Module) -> Collection[Init]:
    """What building the model would have done: each layer's default, then the model's own rule, then peft's."""
    adapters = adapters_of(model)
    rules: dict[nn.Module, Any] = {}
    for module in model.modules():  # Parents come first, so the nearest rule wins.
        if hasattr(type(module), "_init_weights") and inspect.signature(module._init_weights).parameters:  # type: ignore[arg-type]
            rules |= dict.fromkeys(module.modules(), module._init_weights)
    in_adapters = {
        layer
        for module in model.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
        if isinstance(holder := getattr(module, name, None), nn.Module)
        for layer in holder.modules()
    }

    def by_default(module: nn.Module) -> None:
        for name in () if module in in_adapters else (*INITIALISERS, "_init_weights"):
            method = getattr(module, name) if hasattr(type(module), name) else None
            if method and all(each.default is not each.empty for each in inspect.signature(method).parameters.values()):
                method()

    def by_rule(module: nn.Module) -> None:
        if module in rules and module not in in_adapters:
            rules[module](module)

    def by_peft(module: nn.Module) -> None:
        # Any other adapter stays unfilled, and is refused: a layer's default would change the model's output.
        for name, config in adapters.items() if hasattr(type(module), "reset_lora_parameters") else ():
            if getattr(config, "init_lora_weights", None) in (True, "gaussian"):
                module.reset_lora_parameters(name, config.init_lora_weights)  # type: ignore[operator]

    return by_default, by_rule, by_peft
