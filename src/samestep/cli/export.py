"""Write one model's weights: a directory that from_pretrained loads, or a safetensors file for plain torch."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from samestep.checkpoint import store
from samestep.checkpoint.format import DATA_FILE, MANIFEST, Reader
from samestep.checkpoint.meter import Meter
from samestep.checkpoint.storage import Local, Location, location
from samestep.reporting import listing
from samestep.weights.layout import Layout
from samestep.weights.sources import CheckpointModel
from samestep.weights.writer import Output, output_of, size_in_bytes, upload, write_directory, write_file
from samestep.workers import Workers

DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
    **dict.fromkeys(["float64", "fp64"], torch.float64),
}
_ALONE = Workers(0, 0, 1, [torch.device("cpu")])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint, or a run's directory for its newest; a path or a URL")
    parser.add_argument("out", metavar="OUT", help="a directory (one that exists, or a name that ends in /), or a file")
    parser.add_argument("--model", metavar="NAME", help="which model, if there are several; a module in extra will do")
    parser.add_argument("--dtype", metavar="T", choices=DTYPES, help="convert floating-point tensors to %(choices)s")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="of each file in a directory (default: 5GB)")


def run(args: argparse.Namespace) -> int:
    try:
        reader = Reader(store.locate(location(args.checkpoint)))
        out = location(args.out)
        count = _export(reader, out, args)
    except (OSError, TypeError, ValueError) as error:
        _say(str(error))
        return 1
    print(f"wrote {count} tensor(s) from {reader.directory} to {args.out if isinstance(out, Local) else out}")
    return 0


def _say(message: str) -> None:
    print(f"samestep export: {message}", file=sys.stderr)


def _export(reader: Reader, out: Location, args: argparse.Namespace) -> int:
    """Returns the number of tensors."""
    dtype, is_directory = DTYPES.get(args.dtype), out.size() is None and out.exists()
    to_directory = is_directory or args.out.endswith("/") or args.max_shard_size is not None
    limit = size_in_bytes(args.max_shard_size or "5GB")
    if not to_directory and isinstance(out, Local) and not out.path.parent.is_dir():
        raise ValueError(f"{out} must name a file in a directory that exists, or end in / to be a directory")
    if out.name == MANIFEST or DATA_FILE.fullmatch(out.name):
        raise ValueError(f"{out.name} is the name of a checkpoint's own file: choose another")
    model = CheckpointModel(reader, args.model)
    weights = model.weights()
    layout = Layout(**model.layout) if to_directory and model.layout else Layout()
    keys = layout.keys or {key: key for key in (*weights, *model.frozen)}
    if frozen := [own for own in keys.values() if own in model.frozen]:
        problem = f"the checkpoint has only checksums of {listing(frozen)}, since it was saved with save='trainable'"
        if to_directory:
            raise ValueError(f"{problem}: resume the run, and call engine.export")
        _say(f"{problem}, so they are left out")
    if model.not_dense:
        _say(f"left out, as they are not dense tensors: {listing(model.not_dense)}")
    if layout.warning:
        _say(layout.warning)
    keys = {key: own for key, own in keys.items() if own in weights}
    reader.meter = Meter(f"checking {reader.directory}")
    model.verify(keys.values(), with_rests=dtype is not None)
    outputs = {key: output_of(key, weights[own], dtype) for key, own in keys.items()}
    if to_directory:
        write_directory(_ALONE, out, outputs, layout, limit)
    elif isinstance(out, Local):
        _write_one_file(out.path, outputs)
    else:
        with tempfile.TemporaryDirectory(prefix="samestep-export-") as scratch:
            _write_one_file(Path(scratch, out.name), outputs)
            upload(Path(scratch, out.name), out)
    return len(outputs)


def _write_one_file(out: Path, outputs: dict[str, Output]) -> None:
    partial = out.with_name(f".{out.name}.partial")
    meter = Meter(f"exporting to {out}", sum(each.like.nbytes for each in outputs.values()))
    try:
        write_file(_ALONE, partial, outputs, meter)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
