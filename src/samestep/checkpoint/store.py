"""A run's directory: how checkpoints appear in it whole, are found, and go, while the user's files stay."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import time
from pathlib import Path
from typing import IO

from samestep.checkpoint.format import DATA_FILE, FORMAT, MANIFEST, sync
from samestep.reporting import warn

LOCK_FILE = ".samestep-lock"
PARTIAL_PREFIX = ".samestep-partial-"
_STEP = re.compile(r"step-(\d{8,})")
# A run that is being restarted may find its predecessor still on the way out.
_LOCK_PATIENCE = 2.0
_VISIBILITY_PATIENCE = 5.0

StrPath = str | os.PathLike[str]


def absolute(path: StrPath) -> Path:
    """`path` with `~` expanded, unaffected by a later change of the working directory."""
    if re.match(r"\w{2,}://", str(path)):
        raise ValueError(f"checkpoints are written to a mounted file system, not to a URL: {path}")
    return Path(path).expanduser().absolute()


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


def checkpoints(directory: Path) -> dict[int, Path]:
    """The checkpoints in a run's directory by step, oldest first."""
    named = ((_STEP.fullmatch(path.name), path) for path in directory.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in named if match and is_checkpoint(path)))


def locate(path: StrPath) -> Path:
    """`path` if it is a checkpoint, or the newest checkpoint in it if it is a run's directory."""
    path = absolute(path)
    if is_checkpoint(path):
        return path
    if path.is_dir() and (found := checkpoints(path)):
        return found[max(found)]
    problem = "is not a samestep checkpoint or a directory of them" if path.exists() else "does not exist"
    raise FileNotFoundError(f"{path} {problem}")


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


def lock(directory: Path) -> IO[str]:
    """Claim `directory` for this process, until the returned file is closed or the process dies."""
    file = (directory / LOCK_FILE).open("a")
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            # Unlike flock, this lock does not pass to forked loader processes, which outlive a killed worker.
            os.lockf(file.fileno(), os.F_TLOCK, 0)
            return file
        except (OSError, AttributeError) as error:
            if getattr(error, "errno", None) not in (errno.EACCES, errno.EAGAIN):
                warn(f"{directory} cannot be locked, so a second run on it would go unnoticed")
                return file
        if time.monotonic() > deadline:
            file.close()
            raise RuntimeError(f"another run is using {directory}: stop it, or give this run a directory of its own")
        time.sleep(0.1)
