"""A run's directory: how checkpoints appear in it whole, are found, and go, while the user's files stay."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import time
from datetime import datetime
from pathlib import Path

import torch

from samestep.checkpoint.format import (
    DATA_FILE,
    FORMAT,
    MANIFEST,
    read_manifest,
    sync,
    write_tensors,
)
from samestep.checkpoint.regions import DamagedFileError, read_header

PARTIAL_PREFIX = ".samestep-partial-"
_STEP = re.compile(r"step-(\d{8,})")
_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+:")
_VISIBILITY_PATIENCE = 5.0

StrPath = str | os.PathLike[str]


def absolute(path: StrPath) -> Path:
    """`path` with `~` expanded, unaffected by a later change of the working directory."""
    result = Path(path).expanduser().absolute()
    # Path turns s3://bucket into s3:/bucket, and resolve() puts the working directory before that.
    was_url = any(_SCHEME.fullmatch(level.name) and not level.exists() for level in result.parents)
    if was_url or re.match(rf"{_SCHEME.pattern}/", os.fspath(path)):
        raise ValueError(
            f"checkpoints are written to a mounted file system, not to a URL: {path}. "
            "If this is a local directory, create it and give its absolute path"
        )
    return result


def step_name(step: int) -> str:
    """The name of the checkpoint taken after `step` steps."""
    return f"step-{step:08d}"


def _data_files(path: Path) -> list[Path]:
    return [file for file in path.iterdir() if DATA_FILE.fullmatch(file.name)]


def is_checkpoint(path: Path) -> bool:
    """Whether `path` holds a checkpoint of ours, whole or not."""
    if not path.is_dir():
        return False
    if _data_files(path):
        return True
    try:
        with (path / MANIFEST).open("rb") as manifest:
            return FORMAT.encode() in manifest.read(256)
    except FileNotFoundError:
        return False


def named_steps(directory: Path) -> list[int]:
    """The steps, in order, for which `directory` has a checkpoint's name. It looks inside none of them."""
    matches = map(_STEP.fullmatch, os.listdir(directory))
    return sorted(int(match[1]) for match in matches if match and match[0] == step_name(int(match[1])))


def checkpoints(directory: Path, after: int = -1) -> dict[int, Path]:
    """The checkpoints in a run's directory by step, oldest first."""
    paths = {step: directory / step_name(step) for step in named_steps(directory) if step > after}
    return {step: path for step, path in paths.items() if is_checkpoint(path)}


def _written(path: Path) -> datetime:
    return datetime.fromisoformat(read_manifest(path)["created"])


def locate(path: StrPath) -> Path:
    """`path` if it is a checkpoint, or the newest in it if it is a run's directory. If both: the later written."""
    path = absolute(path)
    found = checkpoints(path) if path.is_dir() else {}
    if not found:
        if is_checkpoint(path):
            return path
        problem = "is not a samestep checkpoint or a directory of them" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}")
    newest = found[max(found)]
    return path if is_checkpoint(path) and _written(path) > _written(newest) else newest


def to_resume_from(directory: Path, steps_done: int) -> list[str]:
    """The names of a run's checkpoints, newest first. "." is one if `save` wrote it last, and at a later step."""
    found = checkpoints(directory)
    names = [path.name for path in reversed(found.values())]
    with contextlib.suppress(DamagedFileError):
        is_ahead = is_checkpoint(directory) and (read_manifest(directory)["step"] or 0) > max([steps_done, *found])
        if is_ahead and locate(directory) == directory:
            return [".", *names]
    return names


def check_run_directory(directory: Path) -> None:
    """Raise if `directory` is one of a run's checkpoints, which that run may delete."""
    if _STEP.fullmatch(directory.name) and is_checkpoint(directory) and not named_steps(directory):
        raise ValueError(
            f"{directory} is one checkpoint, not a run's directory. To go on with that run, give engine.checkpoint "
            f"{directory.parent}; to go back to this step, then call engine.load on it"
        )


def check_destination(path: Path) -> None:
    """Raise if saving to `path` would overwrite something that is not a checkpoint."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a checkpoint is a directory: choose another path")
    if (path / MANIFEST).exists() and not is_checkpoint(path):
        raise FileExistsError(f"{path / MANIFEST} is not samestep's and would be overwritten: choose another path")


def publish(partial: Path, path: Path) -> None:
    """Turn a finished temporary directory into the checkpoint `path`, with one rename as the moment of change."""
    sync(partial)
    if not path.exists():
        partial.rename(path)
        sync(path.parent)
        return
    # A directory cannot be renamed over another, but the new data files have new names and a manifest can be.
    check_destination(path)
    outdated = _data_files(path)
    for file in _data_files(partial):
        file.rename(path / file.name)
    sync(path)
    (partial / MANIFEST).replace(path / MANIFEST)
    sync(path)
    for file in outdated:
        file.unlink()
    partial.rmdir()


def prune(directory: Path, step: int, keep: int) -> None:
    """Delete the checkpoints before `step`, so that `keep` remain with it."""
    older = [path for number, path in checkpoints(directory).items() if number < step]
    for path in older[: max(len(older) - keep + 1, 0)]:
        if path.is_symlink():
            continue
        for file in [path / MANIFEST, *_data_files(path)]:
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It stays if the user has put something in it.
            path.rmdir()


def set_aside(path: Path, reason: str) -> Path:
    """Rename a checkpoint, so that it is neither loaded, overwritten nor deleted."""
    names = (path.with_name(f"{path.name}.{reason}{f'-{n}' if n else ''}") for n in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def remove_partials(directory: Path, name: str) -> None:
    """Delete what interrupted saves of the checkpoints that match the regular expression `name` have left."""
    for path in directory.iterdir():
        if re.fullmatch(rf"{re.escape(PARTIAL_PREFIX)}{name}-[0-9a-f]{{8}}", path.name):
            shutil.rmtree(path, ignore_errors=True)


def becomes_visible(path: Path) -> bool:
    """Whether something that another worker has created can be seen here, allowing for a network disk's delay."""
    deadline = time.monotonic() + _VISIBILITY_PATIENCE
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        with contextlib.suppress(OSError):  # Listing makes NFS drop its cached "no such file".
            os.listdir(path.parent)
    return True


def try_out(directory: Path, scratch: Path) -> None:
    """Do in the empty directory `scratch` what a save and a load do, and refuse `directory` if it cannot."""
    try:
        (scratch / "a").mkdir()
        for name in ("new", "old"):
            write_tensors(scratch / "a" / name, {name: torch.zeros(1, device="cpu")})
        (scratch / "a/new").replace(scratch / "a/old")
        sync(scratch / "a")
        (scratch / "a").rename(scratch / "b")
        read_header(scratch / "b/old")["new"].read()
    except (OSError, DamagedFileError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return  # The run can still load, and there may be room by its first save.
        raise OSError(
            f"{directory} cannot hold checkpoints, which need files that can be written, renamed and read back "
            f"({error}): choose a directory on another file system"
        ) from error
