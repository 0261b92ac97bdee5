"""Odd paths and odd file systems."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from samestep.checkpoint import store
from samestep.checkpoint.format import write_slices
from samestep.checkpoint.staging import pack, packed_like
from samestep.checkpoint.storage import Local
from tests.checkpoint.job import Job, assert_same, names, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def plain_job():
    job = Job(schedule=None)
    job.extra = {}
    return job


def step_of(path):
    job = plain_job()
    job.engine.load(path)
    return job.optimizer.state[job.model.gain]["step"]


def test_one_of_a_runs_checkpoints_is_refused_as_a_runs_directory(tmp_path):
    run(tmp_path, 6)
    before = names(tmp_path / "step-00000006")
    with pytest.raises(ValueError, match=f"one checkpoint, not a run's directory.*give engine.checkpoint {tmp_path};"):
        Job().resume(tmp_path / "step-00000006")
    assert sorted(os.listdir(tmp_path / "step-00000006")) == before


def test_a_directory_that_is_a_checkpoint_and_a_run_gives_the_later_written(tmp_path):
    plain_job().train(4).engine.save(tmp_path)
    job = plain_job().resume(tmp_path)
    assert job.first == 4
    job.train(10)
    assert step_of(tmp_path) == 10
    assert plain_job().resume(tmp_path).first == 10
    plain_job().train(2).engine.save(tmp_path)
    assert step_of(tmp_path) == 2
    assert plain_job().resume(tmp_path).first == 10


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_directory_whose_name_is_not_utf_8_resumes(tmp_path):
    directory = tmp_path / os.fsdecode("café".encode("latin-1"))
    run(directory, 3)
    assert_same(run(directory, 6), run(None, 6))


@pytest.mark.parametrize("url", [Path("memory://run/1"), Path("memory://run/1").resolve, "simplecache::memory://run"])
def test_a_url_that_pathlib_has_altered_or_that_has_a_cache_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    engine = Job().engine
    for call in (engine.checkpoint, engine.save, engine.load):
        with pytest.raises(ValueError, match=r"give a URL as a string|has a cache"):
            call(url() if callable(url) else url)
    assert not names(tmp_path)


def test_a_save_looks_inside_no_earlier_checkpoint_when_all_are_kept(tmp_path, monkeypatch):
    job, opened, look = Job().resume(tmp_path, every=1, keep=None).train(5), [], store.is_checkpoint
    monkeypatch.setattr(store, "is_checkpoint", lambda path: opened.append(path) or look(path))
    job.train(8)
    assert len(names(tmp_path)) == 8
    assert not opened


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_mount_without_modes_or_a_directory_sync_holds_a_run(tmp_path, monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(Path, "chmod", failing(errno.EPERM))
    monkeypatch.setattr(
        os, "fsync", lambda d: failing(errno.EINVAL)() if stat.S_ISDIR(os.fstat(d).st_mode) else fsync(d)
    )
    run(tmp_path, 3)
    assert_same(run(tmp_path, 6), run(None, 6))


@pytest.mark.parametrize(("owner", "call", "code"), [(Path, "replace", errno.ENOSYS), (os, "fsync", errno.EIO)])
def test_a_mount_on_which_a_save_would_fail_is_refused_before_training(tmp_path, monkeypatch, owner, call, code):
    monkeypatch.setattr(owner, call, failing(code))
    with pytest.raises(OSError, match=f"cannot hold checkpoints.*{os.strerror(code)}"):
        Job().resume(tmp_path)
    assert not names(tmp_path)


def test_pinned_staging_wastes_little_of_its_powers_of_two():
    block = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768]
    gpt2 = [50257 * 768, 1024 * 768, *block * 12, 768, 768]
    sizes = {str(index): 4 * count for index, count in enumerate(gpt2 * 3)}
    slabs = pack(sizes)
    assert all(size.bit_count() == 1 for size, _ in slabs)
    assert sorted(name for _, offsets in slabs for name in offsets) == sorted(sizes)
    assert sum(size for size, _ in slabs) < 1.02 * sum(sizes.values())


def test_tensors_staged_in_slabs_are_written_whole(tmp_path):
    types = (torch.float64, torch.bfloat16, torch.int8, torch.bool)
    shapes = ((), (3,), (33, 5), (700,))
    tensors = {f"{dtype}{shape}": (torch.randn(shape) * 9).to(dtype) for dtype in types for shape in shapes}
    buffers = packed_like(tensors, pinned=False)
    for name, tensor in tensors.items():
        buffers[name].copy_(tensor)
    write_slices(Local(tmp_path / "file"), buffers)
    assert_same(load_file(tmp_path / "file"), tensors)
