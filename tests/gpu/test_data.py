"""Loaders and their checks, with batches that go to a GPU or lie on one."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import samestep

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning:samestep")]


def test_micro_batches_from_a_loader_process_are_pinned_and_arrive_whole():
    data = torch.rand(64, 8192)
    for move in (False, True):
        engine = samestep.Engine(seed=0)
        user = DataLoader(TensorDataset(data), 32, num_workers=1, pin_memory=True)
        loader = engine.prepare_data_loader(user, micro_batch_size=4, move_to_device=move)
        seen = [x for step in engine.steps(loader, progress=False) for (x,) in step]
        assert all(x.is_cuda if move else x.is_pinned() for x in seen)
        assert torch.equal(torch.cat(seen).cpu(), data)


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_the_checks_do_not_wait_for_samples_that_lie_on_the_gpu():
    engine = samestep.Engine(seed=0)
    loader = engine.prepare_data_loader(DataLoader(Rows(torch.rand(32, 4, device=engine.device)), 8))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(loader)) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_mean_comes_back_on_the_device_in_its_own_type():
    engine = samestep.Engine(seed=0)
    value = torch.tensor([1.5, 2.5], device=engine.device, dtype=torch.bfloat16)
    torch.testing.assert_close(engine.mean(value, weight=3), value)
