"""Write one model's weights as a safetensors file that plain torch loads."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint import store
from samestep.checkpoint.format import DATA_FILE, MANIFEST, Reader, write_tensors
from samestep.checkpoint.tree import tensor_name
from samestep.optim.core.state import REST, Storage
from samestep.reporting import listing

DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
    **dict.fromkeys(["float64", "fp64"], torch.float64),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint, or a run's directory for its newest")
    parser.add_argument("out", metavar="OUT.safetensors", help="the file to write")
    parser.add_argument("--model", metavar="NAME", help="which model, if there are several; a module in extra will do")
    parser.add_argument("--dtype", metavar="T", choices=DTYPES, help="convert floating-point tensors to %(choices)s")


def run(args: argparse.Namespace) -> int:
    try:
        reader = Reader(store.locate(args.checkpoint))
        count = export(reader, store.absolute(args.out), args.model, DTYPES.get(args.dtype))
    except (OSError, ValueError) as error:
        print(f"samestep export: {error}", file=sys.stderr)
        return 1
    print(f"wrote {count} tensor(s) from {reader.directory} to {args.out}")
    return 0


def export(reader: Reader, out: Path, model: str | None, dtype: torch.dtype | None) -> int:
    """Write a model's `state_dict` to `out`, which appears whole or not at all. Returns the number of tensors."""
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"{out} must name a file in a directory that exists")
    if out.name == MANIFEST or DATA_FILE.fullmatch(out.name):
        raise ValueError(f"{out.name} is the name of a checkpoint's own file: choose another")
    state = _choose(reader.manifest, model)
    names = {key: name for key, value in state.items() if (name := tensor_name(value)) is not None}
    if left_out := [key for key in state if key not in names]:
        print(f"samestep export: left out, as they are not dense tensors: {listing(left_out)}", file=sys.stderr)
    rests = {} if dtype is None else _master_bits(reader.manifest)
    reader.verify({*names.values(), *(rests[name] for name in names.values() if name in rests)})
    tensors = {}
    for key, name in names.items():
        stored = reader.view(name)
        if name in rests and dtype != stored.dtype:
            stored = _with_master_bits(stored, reader.view(rests[name]))
        # Always a copy: safetensors refuses tied weights that share memory, and load_state_dict wants both keys.
        tensors[key] = stored.to(dtype if dtype and stored.is_floating_point() else stored.dtype, copy=True)
        if tensors[key].dtype != stored.dtype and (tensors[key].isinf() & stored.float().isfinite()).any():
            raise ValueError(f"{key} has values beyond the range of {dtype}: choose a wider --dtype")
    partial = out.with_name(f".{out.name}.partial")
    try:
        write_tensors(partial, tensors, {"format": "pt"})
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
    return len(tensors)


def _master_bits(manifest: dict[str, Any]) -> dict[str | None, str]:
    """For the name of each 16-bit weight, that of the further bits which an optimizer has kept for it."""
    rests = {}
    for sections in (manifest["shared"], *manifest["workers"]):
        weights = {
            f"{model}/{key}": value for model, state in sections["models"].items() for key, value in state.items()
        }
        for optimizer in sections["optimizers"].values():
            for parameter, state in optimizer["state"].items():
                if parameter in weights and isinstance(state, dict) and (rest := tensor_name(state.get(REST))):
                    rests[tensor_name(weights[parameter])] = rest
    return rests


def _with_master_bits(weight: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    options = {"backend": "reference", "state_dtype": torch.float32, "master_bits": 32}
    return Storage(weight, {REST: rest}, options, rows=None, seed=0).read_weight()


def _choose(manifest: dict[str, Any], name: str | None) -> dict[str, Any]:
    models = dict(manifest["shared"]["models"])
    for rank, own in enumerate(manifest["workers"]):
        suffix = f"@{rank}" if manifest["world_size"] > 1 else ""
        models |= {f"{model}{suffix}": state for model, state in own["models"].items()}
    if name is None and len(models) == 1:
        return next(iter(models.values()))
    extra = manifest["shared"]["extra"]
    models = {k: v for k, v in extra.items() if isinstance(v, dict) and any(map(tensor_name, v.values()))} | models
    if name not in models:
        problem = "say which model with --model" if name is None else f"there is no model {name!r}"
        raise ValueError(f"{problem}; the checkpoint holds {listing(models, 20)}")
    return models[name]
