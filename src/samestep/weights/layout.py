"""What `from_pretrained` expects of a model's directory: which tensors under which keys, and which config files."""

import copy
import dataclasses
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.checkpoint.layout import identity, plain_key
from samestep.checkpoint.model_state import model_state
from samestep.checkpoint.tree import dtype_name
from samestep.reporting import listing
from samestep.torch_private import uncompiled
from samestep.weights.naming import adapters_of


class Layout(NamedTuple):
    """Plain data, so that a checkpoint can hold it for `samestep export`."""

    stem: str = "model"
    """The start of the weight files' names."""
    keys: dict[str, str] | None = None
    """For each key in the files, the model's. `None` for all of the model's, as they are."""
    texts: dict[str, str] = {}  # noqa: RUF012
    """The other files."""
    warning: str = ""

    def texts_for(self, dtype: torch.dtype | None) -> dict[str, str]:
        """`texts`, with the type in which `from_pretrained` is to load the weights."""
        config = json.loads(self.texts.get("config.json", "{}"))
        if dtype is None or "model_type" not in config:
            return self.texts
        config |= dict.fromkeys({"dtype", *config.keys() & {"torch_dtype"}}, dtype_name(dtype))
        return self.texts | {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}


def plain_state(model: nn.Module) -> dict[str, Any]:
    return {plain_key(model, key): value for key, value in model_state(model).items()}


def layout_of(model: nn.Module, state: dict[str, Any], *, in_checkpoint: bool = False) -> Layout:
    """The layout of a model with this `plain_state`, to which it adds what peft computes for its files."""
    model = uncompiled(model.module if isinstance(model, nn.DataParallel) else model)
    if adapters_of(model) and "peft" in sys.modules:
        return _adapter_layout(model, state, in_checkpoint)
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "to_json_string"):
        config = dataclasses.asdict(config) if dataclasses.is_dataclass(config) else config  # type: ignore[arg-type]
        text = json.dumps(dict(config), indent=2, default=str) if isinstance(config, Mapping) else None
        return Layout(texts={"config.json": text} if text else {})
    named = json.loads(config.to_json_string()) | {"architectures": [_class_of(model).__name__]}
    texts = {"config.json": json.dumps(named)}
    if (generation := getattr(model, "generation_config", None)) is not None:
        texts["generation_config.json"] = generation.to_json_string()
    # Of a tie that `from_pretrained` makes by itself, one key is enough.
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    kept = {identity(value) for key, value in state.items() if isinstance(value, Tensor) and key not in tied}
    keys = [key for key, value in state.items() if not (key in tied and identity(value) in kept)]
    return Layout(keys={key: key for key in keys} if len(keys) < len(state) else None, texts=texts)


def stored_layout(model: nn.Module) -> dict[str, Any] | None:
    """For a checkpoint. It is no reason for a save to fail."""
    if not hasattr(model, "config") and not adapters_of(model):
        return None
    try:
        return layout_of(model, plain_state(model), in_checkpoint=True)._asdict()
    except Exception as error:
        return Layout(warning=f"the checkpoint has only the weights, as they are in the model ({error})")._asdict()


def _adapter_layout(model: Any, state: dict[str, Any], in_checkpoint: bool) -> Layout:
    name = (model.active_adapters() if callable(model.active_adapters) else model.active_adapters)[0]
    config = copy.deepcopy(model.peft_config[name])
    if in_checkpoint and config.is_prompt_learning:
        raise ValueError("peft computes a prompt's file from the live model: use engine.export")
    # peft picks and renames stand-ins, so that it gathers nothing. With "auto" it may ask the hub for the base's size.
    stand_ins = {key: torch.empty(each.shape, device="meta") for key, each in state.items() if torch.is_tensor(each)}
    pick = sys.modules["peft"].get_peft_model_state_dict
    chosen = pick(model, stand_ins, name, save_embedding_layers=False if in_checkpoint else "auto")
    own_keys = {stand_in: key for key, stand_in in stand_ins.items()}
    state |= {key: tensor for key, tensor in chosen.items() if tensor not in own_keys}
    # A transformers model that has had `add_adapter` called lacks peft's wrapper, which the files' keys have.
    is_wrapped = hasattr(model, "get_base_model")
    keys = {
        f"{'' if is_wrapped else 'base_model.model.'}{key}": own_keys.get(each, key) for key, each in chosen.items()
    }

    base = model.get_base_model() if is_wrapped else model
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    mapping = {"base_model_class": _class_of(base).__name__, "parent_library": _class_of(base).__module__}
    with tempfile.TemporaryDirectory() as directory:
        config.save_pretrained(directory, auto_mapping_dict=None if config.task_type else mapping)
        texts = {file.name: file.read_text(encoding="utf-8") for file in Path(directory).iterdir()}

    written = {id(state[key]) for key in keys.values()}
    left_out = [key for key, each in state.items() if getattr(each, "requires_grad", False) and id(each) not in written]
    warning = f"adapter {name!r} leaves out {listing(left_out)}, which trains: name it in peft's modules_to_save"
    return Layout("adapter_model", keys, texts, warning if left_out and not config.is_prompt_learning else "")


def _class_of(model: nn.Module) -> type:
    """The model's class, rather than the one that FSDP derives from it."""
    return next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))
