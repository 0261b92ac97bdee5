import pytest
import torch

from samestep.workers import devices


@pytest.mark.parametrize(
    ("assigned", "visible", "indices"),
    [
        ([2], "2,3", [0]),
        (["2"], "0,1,2,3", [2]),
        ([2, 3], "0, 1, 2, 3", [2, 3]),
        (["GPU-b2"], "GPU-a1,GPU-b2", [1]),
        ([1], None, [1]),
        ([], "", []),
    ],
)
def test_rays_gpus_are_found_among_the_visible_ones(assigned, visible, indices):
    assert devices.visible_indices(assigned, visible) == indices


def test_a_gpu_that_was_hidden_from_its_worker_is_named():
    with pytest.raises(RuntimeError, match="GPU 3, which is not in CUDA_VISIBLE_DEVICES='0,1'"):
        devices.visible_indices([3], "0,1")


@pytest.mark.parametrize(
    ("gpus", "shares"),
    [(4, [[0, 1, 2, 3]]), (2, [[0], [1]]), (4, [[0, 2], [1, 3]]), (3, [[0], [1]]), (2, [[0], [1], [0], [1]])],
)
def test_local_workers_start_at_their_own_gpu_and_share_the_rest(gpus, shares):
    assert [devices.local_indices(gpus, rank, len(shares)) for rank in range(len(shares))] == shares


def test_a_worker_that_sees_only_its_own_gpu_takes_it_whatever_its_local_rank():
    assert devices.local_indices(1, local_rank=3, local_world_size=1) == [0]


def test_a_bare_device_type_keeps_the_workers_own_index(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    chosen = [str(device) for choice in (None, "cuda", "cuda:0", "cpu") for device in devices.choose_devices(choice)]
    assert chosen == ["cuda:1", "cuda:1", "cuda:0", "cpu"]
