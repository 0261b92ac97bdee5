"""One training job, written for samestep and for each peer in the way that its manual shows."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import samestep

FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)


@dataclass
class Job:
    model: Callable[[], nn.Module]
    data: Dataset
    loss: Callable  # (model, batch) -> (mean loss, the number of items that it averages, or None)
    batch_size: int  # global
    micro_batch_size: int | None = None
    clip_norm: float | None = None
    optimizer: Callable = FUSED_ADAMW

    def per_worker(self):
        """The samples in one forward pass, and the passes in one step."""
        share = self.batch_size // world_size()
        return self.micro_batch_size or share, share // (self.micro_batch_size or share)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def forever(loader):
    while True:
        yield from loader


# Each loop yields its model after every step.


def with_samestep(job, strategy_kwargs=None, in_backward=False, **options):
    engine = samestep.Engine(seed=0, device="cpu", **options)
    model = engine.prepare_model(job.model(), strategy_kwargs=strategy_kwargs)
    optimizer = engine.prepare_optimizer(job.optimizer(model.parameters()), in_backward=in_backward)
    loader = engine.prepare_data_loader(DataLoader(job.data, job.batch_size), micro_batch_size=job.micro_batch_size)
    for step in engine.steps(loader, max_steps=10**9, progress=False):
        for batch in step:
            loss, weight = job.loss(model, batch)
            engine.backward(loss, weight=weight)
        engine.step(optimizer, clip_norm=job.clip_norm)
        yield model


def by_hand(job, strategy="ddp"):
    """On torch's DDP; with "zero", its ZeroRedundancyOptimizer too; with "fsdp", on FSDP2, block by block."""
    torch.manual_seed(0)
    size, passes = job.per_worker()
    model, has_copies = job.model(), world_size() > 1 and strategy != "fsdp"
    if has_copies:
        model = nn.parallel.DistributedDataParallel(model)
    if strategy == "fsdp":
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        for unit in [*getattr(model, "blocks", model), model]:
            fully_shard(unit, mesh=mesh)
    if strategy == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), job.optimizer, parameters_as_bucket_view=True)
    else:
        optimizer = job.optimizer(model.parameters())
    sampler = DistributedSampler(job.data, shuffle=False) if world_size() > 1 else None
    for number, batch in enumerate(forever(DataLoader(job.data, size, sampler=sampler)), 1):
        with model.no_sync() if has_copies and number % passes else nullcontext():
            loss = job.loss(model, batch)[0]
            (loss / passes if passes > 1 else loss).backward()
        if number % passes == 0:
            if job.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), job.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            yield model


def with_accelerate(job):
    from accelerate import Accelerator

    torch.manual_seed(0)
    size, passes = job.per_worker()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=passes)
    assert accelerator.num_processes == world_size()
    model = job.model()
    model, optimizer, loader = accelerator.prepare(model, job.optimizer(model.parameters()), DataLoader(job.data, size))
    for batch in forever(loader):
        with accelerator.accumulate(model):
            accelerator.backward(job.loss(model, batch)[0])
            if job.clip_norm and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), job.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            yield model


def new_fabric():
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=world_size(), strategy="ddp" if world_size() > 1 else "auto")
    fabric.launch()
    return fabric


def with_fabric(job):
    fabric = new_fabric()
    torch.manual_seed(0)
    size, passes = job.per_worker()
    model = job.model()
    model, optimizer = fabric.setup(model, job.optimizer(model.parameters()))
    for number, batch in enumerate(forever(fabric.setup_dataloaders(DataLoader(job.data, size))), 1):
        with fabric.no_backward_sync(model, enabled=number % passes != 0):
            loss = job.loss(model, batch)[0]
            fabric.backward(loss / passes if passes > 1 else loss)
        if number % passes == 0:
            if job.clip_norm:
                fabric.clip_gradients(model, optimizer, max_norm=job.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            yield model


PEERS = {"torch DDP by hand": by_hand, "Accelerate": with_accelerate, "Lightning Fabric": with_fabric}


# Each of these is the mean of all the values, as an evaluation loop finds it.


def mean_with_samestep(values, batch_size):
    engine = samestep.Engine(device="cpu")
    return torch.cat(
        [engine.gather(batch) for batch in engine.prepare_data_loader(DataLoader(values, batch_size))]
    ).mean()


def mean_by_hand(values, batch_size):
    totals = torch.zeros(2, dtype=torch.float64)
    for batch in DataLoader(values, batch_size // world_size(), sampler=DistributedSampler(values, shuffle=False)):
        totals += torch.stack([batch.sum(), batch.new_tensor(len(batch))])
    dist.all_reduce(totals)
    return totals[0] / totals[1]


def mean_with_accelerate(values, batch_size):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(values, batch_size // world_size()))
    return torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).mean()


def mean_with_fabric(values, batch_size):
    fabric = new_fabric()
    loader = fabric.setup_dataloaders(DataLoader(values, batch_size // world_size()))
    return torch.cat([fabric.all_gather(batch).flatten() for batch in loader]).mean()


PEER_MEANS = dict(zip(PEERS, (mean_by_hand, mean_with_accelerate, mean_with_fabric), strict=True))
