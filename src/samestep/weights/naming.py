"""Finds a model's tensors among a file's, whose keys may lack a prefix, predate a renaming or know nothing of peft."""

import copy
import functools
import importlib
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.layout import plain_key
from samestep.tensors import row_count
from samestep.weights.sources import Weight

_OLD_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_PEFT_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
_PEFT_LEVELS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def adapters_of(model: nn.Module) -> dict[str, Any]:
    """A peft model's configs, by the adapter's name."""
    configs = getattr(model, "peft_config", None)
    return configs if isinstance(configs, dict) else {}


def original_of(key: str) -> str:
    """For a key in a module that peft has copied in order to train it, the key in the original."""
    return _PEFT_COPY.sub(".original_module.", key)


class Naming:
    """Of one model with these `keys`, and one source."""

    def __init__(self, model: Any, keys: Collection[str], weights: Mapping[str, Weight]) -> None:
        self._adapters = adapters_of(model)
        self._base = model.get_base_model() if self._adapters and hasattr(model, "get_base_model") else model
        path = next((path for path, module in model.named_modules() if module is self._base), "")
        self._to_base = f"{plain_key(model, path)}."
        self._prefix = f"{getattr(self._base, 'base_model_prefix', '')}."
        self.weights = dict(weights)
        """The source, with what transformers would rename or convert under its new keys."""
        if self._prefix != "." and "transformers.modeling_utils" in sys.modules:
            found = {self.find(key) for key in keys}
            strange = {key: self.weights.pop(key) for key in weights if key not in found}
            self.weights = _converted(self._base, dict.fromkeys(map(self._in_base, keys), True), strange) | self.weights

    def find(self, key: str) -> str | None:
        """The key in `weights` of the model's `key`."""
        base = self._in_base(key)
        spellings = [key, *(self._in_adapter_file(key, name) for name in self._adapters), base]
        spellings += [self._prefix + base, base.removeprefix(self._prefix)]
        for new, old in _OLD_ENDINGS.items():
            spellings += [each.removesuffix(new) + old for each in spellings if each.endswith(new)]
        return next((each for each in spellings if each in self.weights), None)

    def is_adapter(self, key: str) -> bool:
        return any(name in key.split(".") for name in self._adapters)

    def unexpected(self, used: Collection[str | None]) -> list[str]:
        """The source's keys for which the model has no use, but for those that it is known to have dropped."""
        dropped = [r"\.position_ids$", r"rotary_emb\.inv_freq$"]
        for module in self._base.modules():
            dropped += getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        pattern = re.compile("|".join(set(dropped)))
        return [key for key in self.weights if key not in used and not pattern.search(key)]

    def _in_base(self, key: str) -> str:
        return _PEFT_LEVELS.sub("", key.removeprefix(self._to_base)) if self._adapters else key

    @staticmethod
    def _in_adapter_file(key: str, adapter: str) -> str:
        kept = ".".join(level for level in key.split(".") if level not in (adapter, "modules_to_save"))
        return kept.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def _converted(model: Any, keys: dict[str, bool], weights: dict[str, Weight]) -> dict[str, Weight]:
    """From version 5 on, transformers renames many models' keys as it loads, and stacks or splits some tensors.

    Only it knows how, so its own rules are used. It is imported already, since the model is one of its own.
    """
    try:
        loading = importlib.import_module("transformers.core_model_loading")
        rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    except ImportError:
        return weights
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    result: dict[str, Weight] = {}
    inputs: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(weights, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, keys)
        if new in keys and pattern is not None:
            inputs.setdefault(new, []).append((key, pattern))
        else:
            result[new if new in keys else key] = weights[key]

    def convert(target: str, read: Callable[[Weight], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(next(rule for rule in converters if inputs[target][0][1] in rule.source_patterns))
        for key, pattern in inputs[target]:
            converter.add_tensor(target, key, pattern, read(weights[key]))
        made = converter.convert(target, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    @functools.lru_cache(maxsize=1)  # A conversion needs whole tensors, and is asked for a few rows at a time.
    def made_for(target: str) -> dict[str, Tensor]:
        return convert(target, lambda weight: weight.read(range(row_count(weight.shape)))[0])

    def read(target: str, key: str, rows: range) -> tuple[Tensor, None]:
        return made_for(target)[key][rows.start : rows.stop], None

    for target in inputs:
        for key, like in convert(target, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta")).items():
            result[key] = Weight(like.dtype, tuple(like.shape), functools.partial(read, target, key))
    return result
