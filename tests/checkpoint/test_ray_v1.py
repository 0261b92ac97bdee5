"""Ray Train v1, which a process chooses before it imports Ray."""

import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from samestep.checkpoint.format import Reader
from tests.checkpoint.job import Job
from tests.ray_cluster import ray_cluster  # noqa: F401

IS_V1 = os.environ.get("RAY_TRAIN_V2_ENABLED") == "0"


def killed_once(config):
    scratch = Path(config["scratch"])
    restarted = (scratch / "died").exists()

    def after_step(step):
        if step.index == 4 and not restarted:
            (scratch / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    # After the restart the directory is empty, so only Ray's storage can have the checkpoint.
    job = Job().resume(scratch / f"local-{restarted}", every=2).train(6, after_step)
    (scratch / "result").write_text(json.dumps([job.first, job.log["losses"]]))


def test_a_ray_train_without_upload_modes_gets_each_checkpoint_once_it_is_whole(tmp_path, monkeypatch):
    reported = []
    train = SimpleNamespace(
        Checkpoint=SimpleNamespace(from_directory=Reader),
        get_checkpoint=lambda: None,
        report=lambda metrics, checkpoint: reported.append((metrics["step"], checkpoint.manifest["step"])),
    )
    job = Job()
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(train=train))
    monkeypatch.setitem(sys.modules, "ray.train", train)
    monkeypatch.setattr("samestep.checkpoint.checkpointer.under_ray", lambda: True)
    job.resume(tmp_path, every=2).train(3)
    assert reported == [(2, 2), (3, 3)]


@pytest.mark.skipif(not IS_V1, reason="run this file by itself, with RAY_TRAIN_V2_ENABLED=0")
def test_a_killed_worker_is_recovered_under_real_ray_train_v1(ray_cluster, tmp_path):  # noqa: F811
    import ray.train
    from ray.train.torch import TorchTrainer

    assert not hasattr(ray.train, "CheckpointUploadMode")
    result = TorchTrainer(
        killed_once,
        train_loop_config={"scratch": str(tmp_path)},
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig("run", str(tmp_path / "storage"), failure_config=ray.train.FailureConfig(1)),
    ).fit()
    first, losses = json.loads((tmp_path / "result").read_text())
    assert first in (2, 4)
    assert losses == pytest.approx(Job().train(6).log["losses"], rel=1e-6)
    assert result.metrics["step"] == 6
