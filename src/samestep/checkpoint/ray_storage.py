"""Checkpoints to and from Ray Train's storage. Ray is imported only inside one of its workers."""

import re
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from samestep.checkpoint import store
from samestep.checkpoint.writer import Destination, new_token

_REPORTED = re.compile(r"(step-(\d{8,}))-[0-9a-f]{8}")


def fetch(directory: Path) -> int | None:
    """The step of Ray's latest checkpoint, if it is one of ours. It is copied to `directory` unless it is there."""
    import ray.train

    checkpoint = ray.train.get_checkpoint()
    match = _REPORTED.fullmatch(Path(checkpoint.path).name) if checkpoint else None
    if match is None:
        return None
    destination = Destination(directory / match[1], directory, new_token())
    if not store.is_checkpoint(destination.path):
        checkpoint.to_directory(destination.partial)
        store.publish(destination.partial, destination.path)
    return int(match[2])


def report(path: Path, step: int, is_main: bool, wait_until_written: Callable[[], Any]) -> "Future[None]":
    """Report the checkpoint that is being written to `path`. Returns a future of its upload.

    `ray.train.report` is a barrier that the script may also call, so every worker calls it here, in the training
    thread. Only the upload waits for the write.
    """
    import ray.train

    uploaded: Future[None] = Future()
    if not is_main:
        ray.train.report({"step": step})
        uploaded.set_result(None)
        return uploaded
    storage = ray.train.get_context().get_storage()

    def upload(checkpoint: Any, name: str) -> Any:
        try:
            wait_until_written()
            return storage.persist_current_checkpoint(checkpoint, name)
        finally:
            # Ray fails the run if the upload does, and may retry it first.
            if not uploaded.done():
                uploaded.set_result(None)

    ray.train.report(
        {"step": step},
        checkpoint=ray.train.Checkpoint.from_directory(path),
        checkpoint_dir_name=f"{path.name}-{new_token()}",
        checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
        delete_local_checkpoint_after_upload=False,
        checkpoint_upload_fn=upload,
    )
    return uploaded
