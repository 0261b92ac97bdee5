"""Files behind an fsspec URL. Failures that may pass are retried, and no message gives a secret away."""

import contextlib
import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from fsspec import get_filesystem_class
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from samestep.checkpoint.storage import Chunks, Local, Location

T = TypeVar("T")

PATIENCE_SECONDS = 120.0
_LONGEST_PAUSE = 10.0
_PIECE_BYTES = 2**24  # fsspec copies whatever one `write` is given.
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|signature|connection_string", re.IGNORECASE)
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GCS", "FSSPEC_", "HF_")
_SECRETS_IN_URL = re.compile(r"(?<=://)[^/@\s]*@|\?[^\s'\"]*=[^\s'\"]*")
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, TypeError, ValueError)


@dataclass(frozen=True)
class Remote(Location):
    """It assumes what S3 promises: a write is all or nothing, and every read and listing after it shows it."""

    address: str = field(repr=False)
    path: str = field(repr=False)
    system: Any = field(repr=False, compare=False)
    secrets: tuple[str, ...] = field(repr=False, compare=False)

    def __str__(self) -> str:
        return _SECRETS_IN_URL.sub("", self.address)

    def __truediv__(self, name: str) -> "Remote":
        return replace(self, address=f"{self.address}/{name}", path=f"{self.path}/{name}")

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Remote":
        return replace(self, address=self.address.rpartition("/")[0], path=self.path.rpartition("/")[0])

    def names(self) -> list[str]:
        try:
            found = self._try("listing", lambda: self.system.ls(self.path, detail=False))
        except FileNotFoundError:
            return []
        # A file lists itself, and so does a directory that a web console has made.
        return sorted(
            {each.rstrip("/").rpartition("/")[2] for each in found if each.strip("/") != self.path.strip("/")}
        )

    def size(self) -> int | None:
        try:
            facts = self._try("looking at", lambda: self.system.info(self.path))
        except FileNotFoundError:
            return None
        return facts["size"] if facts["type"] == "file" else None

    def read(self) -> bytes:
        return self._try("reading", lambda: self.system.cat_file(self.path))

    def read_into(self, target: memoryview, start: int) -> int:
        end = start + len(target)
        data = self._try("reading", lambda: self.system.cat_file(self.path, start=start, end=end)) if target else b""
        target[: len(data)] = data
        return len(data)

    def write(self, chunks: Chunks, *, durable: bool = True) -> None:
        self._try("writing", lambda: self._upload(chunks), once=not durable)

    def delete(self) -> None:
        if self.system.async_impl or self.size() is not None:
            with contextlib.suppress(FileNotFoundError):
                self._try("deleting", lambda: self.system.rm_file(self.path))

    def move_files(self, target: "Remote") -> None:
        files = [self / name for name in self.names() if (self / name).size() is not None]
        for file in files:
            file._copy(target / file.name)
        for file in files:
            file.delete()

    def _copy(self, target: "Remote") -> None:
        self._try("writing", target._make_directory)
        self._try("copying", lambda: self.system.cp_file(self.path, target.path))

    def _make_directory(self) -> None:
        # Object stores, which are the asynchronous ones, have no directories. s3fs would create the bucket.
        if not self.system.async_impl:
            self.system.makedirs(self.parent.path, exist_ok=True)

    def _upload(self, chunks: Chunks) -> None:
        self._make_directory()
        if sum(map(len, chunks)) <= _PIECE_BYTES:
            self.system.pipe_file(self.path, b"".join(chunks))
            return
        stream = self.system.open(self.path, "wb")
        try:
            for chunk in chunks:
                for start in range(0, len(chunk), _PIECE_BYTES):
                    stream.write(memoryview(chunk)[start : start + _PIECE_BYTES])
            stream.close()
        except BaseException:
            # Closing it, which its finaliser would do too, makes a file of what has been sent so far.
            with contextlib.suppress(Exception):
                stream.discard()
            with contextlib.suppress(AttributeError):
                stream.closed = True
            raise

    def _try(self, doing: str, action: Callable[[], T], *, once: bool = False) -> T:
        started, pause = time.monotonic(), 0.1
        while True:
            try:
                return action()
            except Exception as error:
                kind = next((each for each in (FileNotFoundError, PermissionError) if isinstance(error, each)), OSError)
                is_lasting, said = _is_lasting(error), _without(self.secrets, f"{type(error).__name__}: {error}")
            # Raised out here, since a traceback would show the client's own error as its context.
            if is_lasting or once:
                raise kind(f"{doing} {self} failed ({said}): check the URL, storage_options and the credentials")
            if (waited := time.monotonic() - started) > PATIENCE_SECONDS:
                raise OSError(errno.EIO, f"{doing} {self} has kept failing for {waited:.0f} s ({said})")
            time.sleep(pause * (1 + random.SystemRandom().random()))  # The global generator is the script's.
            pause = min(2 * pause, _LONGEST_PAUSE)


def open_url(url: str, options: Mapping[str, Any]) -> Location:
    shown = _SECRETS_IN_URL.sub("", url)
    if re.search(r"cached?::", url):
        raise ValueError(f"{shown} has a cache, which would hide what other workers write: leave that part out")
    variables = {name: value for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLES)}
    in_url = [form for part in re.findall(r"://[^/@:]*:([^/@]+)@", url) for form in (part, unquote(part))]
    secrets = tuple(sorted({*_secrets_in(options), *_secrets_in(variables), *in_url}, key=len, reverse=True))
    try:
        # Either keeps the script's own client as it is. The first reuses connections, and not all clients take it.
        is_object_store = get_filesystem_class(url.partition(":")[0]).async_impl
        own = {"use_listings_cache": False} if is_object_store else {"skip_instance_cache": True}
        system, path = url_to_fs(url, **{**options, **own})
    except Exception as error:
        said = _without(secrets, f"{type(error).__name__}: {error}")
    else:
        if isinstance(system, LocalFileSystem):
            return Local(Path(path))
        system.dircache.use_listings_cache = False  # Other workers write there too.
        return Remote(url.rstrip("/"), path.rstrip("/"), system, secrets)
    package = "samestep[s3]" if url.startswith("s3") else "fsspec's package for it"
    raise ValueError(f"cannot open {shown} ({said}): check the URL and storage_options, and install {package}")


def _is_lasting(error: Exception) -> bool:
    """Whether trying again would be of no use. Clients have many names for what may pass, so that is the default."""
    is_refused = getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSYS)
    return is_refused or isinstance(error, _LASTING) or bool(re.search("Credentials|Validation", type(error).__name__))


def _secrets_in(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = is_secret or _SECRET_NAME.search(str(name)) is not None
        if isinstance(value, Mapping):
            yield from _secrets_in(value, hidden)
        elif hidden and isinstance(value, str) and value:
            yield value


def _without(secrets: tuple[str, ...], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return _SECRETS_IN_URL.sub("", text)
