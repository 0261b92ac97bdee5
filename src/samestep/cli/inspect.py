"""Sum up a run, and show what a checkpoint holds and whether its checksums hold."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

from samestep.checkpoint import store
from samestep.checkpoint.format import Reader, read_manifest
from samestep.checkpoint.frozen import record_in
from samestep.checkpoint.meter import Meter, in_bytes
from samestep.checkpoint.regions import DamagedFileError
from samestep.checkpoint.storage import location
from samestep.checkpoint.tree import DTYPES, tensor_names
from samestep.cli.inspect_run import facts_of_run
from samestep.record.files import Record
from samestep.reporting import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint, or a run's directory; a path or a URL")
    parser.add_argument("--tensors", action="store_true", help="list every tensor too")


def run(args: argparse.Namespace) -> int:
    """Returns 0 for a whole checkpoint, 1 for a damaged one, and 2 if there is none that this version can read."""
    try:
        if (record := Record(location(args.checkpoint))).steps:
            for label, text in facts_of_run(record):
                _show(label, text)
            if store.newest(record.run) is None and not store.is_checkpoint(record.run):
                return 0
            print()
        path = store.locate(record.run)
        _show("checkpoint", path)
        manifest = read_manifest(path)
        for label, text in _facts(manifest):
            _show(label, text)
        for name, entry in manifest["tensors"].items() if args.tensors else ():
            _show("tensor", f"{name}  {entry['dtype']}{entry['shape']}")
        reader = Reader(path, manifest)
        reader.meter = Meter("checking", sum(manifest["files"].values()))
        reader.verify(reader.tensors)
    except DamagedFileError as error:
        _show("checksums", f"FAILED: {error}")
        return 1
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        print(f"samestep inspect: {error}", file=sys.stderr)
        return 2
    _show("checksums", "all hold")
    return 0


def _show(label: str, text: Any) -> None:
    print(printable(f"{label:<11} {text}"))


def _facts(manifest: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "step", manifest["step"]
    if best := manifest.get("best"):
        yield "best", f"{best['name']} was {best['value']}, its {best['mode']} so far"
    yield "written", f"{manifest['created']} by {manifest['world_size']} worker(s), format {manifest['version']}"
    yield "size", f"{in_bytes(sum(manifest['files'].values()))} in {len(manifest['files'])} file(s)"
    yield "settings", _plain(manifest["settings"])
    views = [("", manifest["shared"]), *((f" (worker {rank})", own) for rank, own in enumerate(manifest["workers"]))]
    for whose, sections in views:
        for name, model in sections["models"].items():
            frozen = sum(1 for data in model.values() if record_in(data))
            checksums = f", and only the checksums of {frozen:,} frozen tensor(s)" if frozen else ""
            yield "model", f"{name}{whose}: {_tensors(manifest, model)}{checksums}"
        for name, optimizer in sections["optimizers"].items():
            yield "optimizer", f"{name}{whose}: {optimizer['kind']}, {_tensors(manifest, optimizer['state'])}"
            for group in optimizer["groups"]:
                yield "", f"  {len(group['params'])} parameter(s): {_plain(group['options'])}"
        for section, label in (("parts", "engine"), ("extra", "extra")):
            for name, state in sections[section].items():
                details = [_plain(state), _tensors(manifest, state) if any(tensor_names(state)) else ""]
                yield label, f"{name}{whose}: {'; '.join(filter(None, details))}"


def _plain(state: Any) -> str:
    """The short values at the top of a stored dict."""
    shown = []
    for key, value in state.items() if isinstance(state, dict) else ():
        value = value.get("$tuple", value.get("$dtype", value.get("$float", value))) if type(value) is dict else value
        text = value if isinstance(value, str) else json.dumps(value)
        if len(text) <= 40 and "$" not in text and not key.startswith(("_", "$")):
            shown.append(f"{key}={text}")
    return ", ".join(shown)


def _tensors(manifest: dict[str, Any], state: Any) -> str:
    entries = [manifest["tensors"][name] for name in set(tensor_names(state))]
    if not entries:
        return "no tensors"
    values = sum(math.prod(entry["shape"]) for entry in entries)
    size = sum(math.prod(entry["shape"]) * DTYPES[entry["dtype"]].itemsize for entry in entries)
    dtypes = ", ".join(sorted({entry["dtype"] for entry in entries}))
    return f"{len(entries):,} tensor(s), {values:,} values, {in_bytes(size)} ({dtypes})"
