"""A menu of what training loops do, loops drawn from it, and the script that runs one."""

import copy
import random
import warnings
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, default_collate

import samestep
from samestep import optim

STEPS, CODES, WIDTH, LENGTH, IGNORED = 6, 11, 16, 4, -100


class Layer(nn.Module):
    """`x + body(x, *parts)`, with the parts as its own."""

    def __init__(self, body, *parts):
        super().__init__()
        self.body, self.count = body, len(parts)
        for number, part in enumerate(parts):
            is_buffer = type(part) is torch.Tensor
            (self.register_buffer if is_buffer else self.__setattr__)(f"part{number}", part)

    def forward(self, x):
        return x + self.body(x, *(getattr(self, f"part{number}") for number in range(self.count))).tanh()


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs)


def matrix():
    return nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)


def chain(*modules):
    return Layer(lambda x, *parts: nn.Sequential(*parts)(x), *modules)


def channels_first(*modules):
    return Layer(lambda x, *parts: nn.Sequential(*parts)(x.mT).mT, *modules)


def recomputed(reentrant):
    def body(x, part):
        return checkpoint(lambda x: F.dropout(part(x), 0.1, part.training), x, use_reentrant=reentrant)

    return Layer(body, linear())


def two_views():
    first = matrix()
    return Layer(lambda x, a, b: (x @ a).tanh() @ b, first, nn.Parameter(first.data.t()))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += self.training
        return x * (1 + 0.05 * self.calls.to(x.dtype))


LAYERS = {
    "dropout": lambda: chain(linear(), nn.Dropout(0.2)),
    "batch norm": lambda: channels_first(nn.Conv1d(WIDTH, WIDTH, 3, padding=1, bias=False), nn.BatchNorm1d(WIDTH)),
    "cumulative batch norm": lambda: channels_first(nn.BatchNorm1d(WIDTH, momentum=None)),
    "layer norm": lambda: chain(nn.LayerNorm(WIDTH), linear()),
    "wide": lambda: chain(linear(WIDTH, 1031), nn.Tanh(), linear(1031)),  # Cut by rows, and unevenly.
    "narrow": lambda: chain(linear(WIDTH, 1), linear(1)),  # Fewer rows than workers.
    "constant buffer": lambda: Layer(lambda x, part, scale: part(x) * scale.to(x.dtype), linear(), torch.rand(WIDTH)),
    "used twice": lambda: Layer(lambda x, part: part(part(x).tanh()), linear()),
    "summed weights": lambda: Layer(lambda x, a, b: x @ (a.T + b.T), matrix(), matrix()),
    "unused": lambda: Layer(lambda x, part, _: part(x), linear(), linear()),
    "experts": lambda: Layer(lambda x, a, b: (a if random.random() < 0.8 else b)(x), linear(), linear()),
    "checkpointed": partial(recomputed, False),
}
RISKY_LAYERS = {
    "spectral norm": lambda: chain(nn.utils.parametrizations.spectral_norm(linear())),
    "counting buffer": Counting,
    "two parameters on one storage": two_views,
    "reentrant checkpoint": partial(recomputed, True),
    "detached weight": lambda: Layer(lambda x, a: (x @ a.detach()).tanh() @ a, matrix()),
}


class Model(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.embedding = nn.Embedding(CODES, WIDTH, max_norm=1.0 if loop.hazard == "max_norm" else None)
        self.first = linear()
        names = [*loop.layers, *({loop.hazard} & RISKY_LAYERS.keys())]
        self.layers = nn.ModuleList((LAYERS | RISKY_LAYERS)[name]() for name in names)
        self.head = linear(WIDTH, CODES)
        if loop.tied:
            self.head.weight = self.embedding.weight

    def forward(self, codes, noise):
        x = self.first(self.embedding(codes) + noise)
        for layer in self.layers:
            x = layer(x)
        return self.head(x / 4)


class Samples(Dataset):
    """Sequences of which 0 to all tokens have a label, with noise from all three global generators."""

    def __init__(self, loop):
        generator = torch.Generator().manual_seed(loop.seed)
        self.codes = torch.randint(CODES, (loop.samples, LENGTH + 1), generator=generator)
        fewest = LENGTH if loop.weight == "samples" else 0
        self.labelled = torch.randint(fewest, LENGTH + 1, (loop.samples,), generator=generator)

    def __len__(self):
        return len(self.codes)

    def __getitem__(self, index):
        codes, noise = self.codes[index], torch.randn(LENGTH, WIDTH) * random.random() * np.random.uniform(0, 0.3)
        return codes[:-1], noise, codes[1:].masked_fill(torch.arange(LENGTH) >= self.labelled[index], IGNORED)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, random.sample(range(len(self.samples)), len(self.samples)))


class UnevenBatches:
    def __init__(self, samples, size):
        self.samples, self.size = samples, size

    def __iter__(self):
        order = random.sample(range(self.samples), self.samples)
        while order:
            size = random.randint(1, self.size)
            yield order[:size]
            del order[:size]


LOADERS = {
    "in order": DataLoader,
    "shuffled": partial(DataLoader, shuffle=True),
    "without the short batch": partial(DataLoader, shuffle=True, drop_last=True),
    "own generator": lambda data, size: DataLoader(data, size, True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda data, size: DataLoader(data, size, sampler=WeightedRandomSampler(data.labelled + 1, len(data))),
    "uneven batches": lambda data, size: DataLoader(data, batch_sampler=UnevenBatches(len(data), size)),
    "stream": lambda data, size: DataLoader(Stream(data), size),
}


class Momentum(torch.optim.Optimizer):
    """One that the engine knows nothing of. If `normalised`, it needs the norm of all gradients."""

    def __init__(self, parameters, normalised=False):
        super().__init__(parameters, {"lr": 0.1})
        self.normalised = normalised

    @torch.no_grad()
    def step(self):
        pairs = [(p, group["lr"]) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum() for p, _ in pairs) ** 0.5 + 1e-3 if self.normalised else 1
        for parameter, lr in pairs:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            parameter.sub_(momentum.lerp_(parameter.grad / norm, 0.5), alpha=lr)


ADAM = {"lr": 0.01, "eps": 1e-4}
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "AdamW": partial(optim.AdamW, **ADAM),
    "AdamW, int8": partial(optim.AdamW, **ADAM, state_dtype=torch.int8),
    "Adam, bf16": partial(optim.Adam, **ADAM, state_dtype=torch.bfloat16),
    "RMSprop": partial(optim.RMSprop, lr=0.003, eps=1e-3),
    "LAMB": partial(optim.LAMB, **ADAM),
    "Muon": partial(optim.Muon, lr=0.01),
    "Shampoo": partial(optim.Shampoo, **ADAM, precondition_frequency=2, max_preconditioner_dim=256),
    "torch's SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "torch's AdamW": partial(torch.optim.AdamW, **ADAM),
    "torch's Adagrad": partial(torch.optim.Adagrad, **ADAM),
    "foreign": Momentum,
}

HAZARDS = {
    "max_norm": r"embedding\.weight|head\.weight",
    "spectral norm": r"buffer.*\._[uv]",
    "counting buffer": r"\.calls",
    "two parameters on one storage": "FSDP cannot shard|in the same memory|in_backward=True cannot",
    "reentrant checkpoint": "reentrant",
    "detached weight": r"weight\.detach\(\)",
    "break": "left before its end|different calls",
    "schedule by own loss": "disagree on lr",
    "scheduler left out": "scheduler|StepLR",
    "statistic of all parameters": "statistic of them all",
    "sampler seeded by rank": "sampler",
    "stream that is not split": "same samples|each worker has its own state of loader",
    "frozen on one worker": "frozen parameters",
}
"""What a loop may do that cannot give one worker's result, and words of the message that must then say so."""

BODIES = ["plain", "two calls", "two passes", "two updates", "unscale", "discard", "look first", "evaluate"]
LOSSES = ["mean", "mean", "mean", "sum", "across samples", "of a drawn batch"]
FREEZING = ["none", "frozen", "thawed at step 2", "frozen at step 2", "added at step 2", "added inside step 2"]


class Start(NamedTuple):
    """How a loop is started. None of it may change the result."""

    workers: int = 1
    strategy: str = "ddp"
    shard_gradients: bool = False
    small_buckets: bool = False
    in_backward: bool = False
    replicas: int = 1


class Loop(NamedTuple):
    seed: int
    layers: list[str]
    tied: bool
    freezing: str
    optimizer: str
    loader: str
    samples: int
    batch_size: int
    micro_batch_size: int
    weight: str
    body: str
    clip_norm: float | None
    precision: str
    sums_in_fp32: bool
    bitwise: bool
    averages: bool
    hazard: str | None
    saves_every: int
    killed_in: int
    starts: tuple[Start, Start]
    loss: str
    grows_batch: bool
    lockstep: bool
    save: str
    device: str = "cpu"

    @property
    def rounds_coarsely(self):
        """Whether a change in a gradient's last bit can flip a rounding to 8 or 16 bits."""
        return self.precision != "fp32" or self.optimizer in ("AdamW, int8", "Adam, bf16", "Muon")


def draw(seed):
    rng = random.Random(seed)

    def chance(probability):
        return rng.random() < probability

    hazard = rng.choice(list(HAZARDS)) if chance(0.25) else None
    optimizer = "foreign" if hazard == "statistic of all parameters" else rng.choice(list(OPTIMIZERS))
    is_ours = not optimizer.startswith(("torch's", "foreign"))
    precision = rng.choice(["fp32"] * 4 + ["bf16", "fp16"] + ["bf16-true"] * 2 * is_ours)
    micro_batch_size, micro_batches = rng.randint(1, 3), rng.choice([1, 2, 3, 4, 4, 5, 7])
    batch_size = micro_batch_size * micro_batches - rng.randrange(micro_batch_size)
    # Shampoo's roots of nearly singular factors turn a change in the last bit into one in the first. Muon too scales
    # up the directions that hold nothing but rounding, of which 16-bit weights leave much.
    bitwise = optimizer == "Shampoo" or chance(0.6) or (optimizer, precision) == ("Muon", "bf16-true")

    takes_late_groups = optimizer != "torch's Adagrad" or torch.__version__ >= "2.13"  # 2.11's makes no state for them.
    freezings = [each for each in FREEZING if takes_late_groups or not each.startswith("added")]

    def start(workers):
        suits_fsdp = optimizer != "Shampoo" and not (bitwise and optimizer in ("LAMB", "foreign"))
        strategy = rng.choice(["ddp", "zero", "zero"] + ["fsdp"] * 2 * suits_fsdp)
        if strategy == "fsdp":
            return Start(workers, strategy, replicas=rng.choice([1, 2]) if workers % 2 == 0 else 1)
        in_backward = optimizer != "foreign" and chance(0.6 if workers >= micro_batches else 0.2)
        return Start(workers, strategy, strategy == "zero" and chance(0.5), chance(0.5), in_backward)

    return Loop(
        seed=seed,
        layers=rng.choices(list(LAYERS), k=rng.randint(1, 3)),
        tied=chance(0.3),
        freezing=rng.choice(freezings),
        optimizer=optimizer,
        loader=rng.choice(list(LOADERS)),
        samples=batch_size * rng.randint(1, 3) + rng.randrange(batch_size),
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        weight=rng.choice(["samples", "tokens", "tokens in a tensor"]),
        body=rng.choice(["plain"] * 2 + BODIES),
        clip_norm=rng.choice([None, 0.3]),
        precision=precision,
        sums_in_fp32=precision == "bf16-true" and chance(0.5),
        bitwise=bitwise,
        averages=chance(0.3),
        hazard=hazard,
        saves_every=rng.randint(1, 2),
        killed_in=rng.randrange(1, STEPS),
        starts=tuple(map(start, rng.sample([1, 2, 3, 4], 2))),
        loss="mean" if hazard else rng.choice(LOSSES),
        grows_batch=chance(0.2),
        lockstep=chance(0.2),
        save=rng.choice(["all", "all", "trainable"]),
    )


class Killed(BaseException):
    pass


class Outcome(NamedTuple):
    warnings: list[str]
    error: Exception | None = None
    state: dict | None = None


def run(loop, start, directory=None, killed_in=None):
    """Runs the loop, or its rest, on this worker."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = error = None
        try:
            with suppress(Killed):
                state = Script(loop, start).train(directory, killed_in)
        except (RuntimeError, ValueError) as raised:
            if loop.hazard is None:
                raise
            error = raised
    return Outcome([str(each.message) for each in caught], error, state)


def without_idle_velocity(state):
    """Our SGD's zeros for a parameter that has never had a gradient mean the same as none, and a load drops them."""

    def is_idle(values, name):
        return name == "momentum_buffer" and values.get("step") == 0 and not values[name].any()

    return {key: {name: each[name] for name in each if not is_idle(each, name)} for key, each in state.items()}


def contrastive(rows):
    return F.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=rows.device)) + rows.square().mean()


def drawn_batch(loop):
    """From the global generators, which the engine has seeded alike on all workers."""
    data = Samples(loop)
    samples = [data[index] for index in torch.randint(len(data), (loop.batch_size,))]
    return [each.to(loop.device) for each in default_collate(samples)]


class Script:
    def __init__(self, loop, start):
        self.loop = loop
        self.engine = engine = samestep.Engine(
            seed=loop.seed,
            device=loop.device,
            timeout=60,
            strategy=start.strategy,
            replicas=start.replicas,
            precision=loop.precision,
            bitwise=loop.bitwise,
            accum_dtype=torch.float32 if loop.sums_in_fp32 else None,
        )
        model = Model(loop)
        self.initial = {key: value.clone() for key, value in model.state_dict().items()}
        model.first.requires_grad_(loop.freezing in ("none", "frozen at step 2", "added inside step 2"))
        options = {"shard_gradients": True} if start.shard_gradients else {}
        options |= {"bucket_cap_mb": 0.002} if start.small_buckets else {}
        self.model = engine.prepare_model(model, strategy_kwargs=options, save=loop.save)

        left_out = {*model.first.parameters()} if loop.freezing.startswith("added") else set()
        parameters = [each for each in model.parameters() if each not in left_out]
        parts = [parameters[::2], parameters[1::2]] if loop.body == "two updates" else [parameters]
        self.optimizers = [self.prepare_optimizer(part, start) for part in parts]
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 2, 0.5)

        self.ema = engine.prepare_ema(model, 0.8) if loop.averages else None

        data, shard = Samples(loop), True
        loader = LOADERS[loop.loader](data, loop.batch_size)
        if loop.hazard == "sampler seeded by rank":
            order = random.Random(engine.rank).sample(range(len(data)), len(data))
            loader = DataLoader(data, loop.batch_size, sampler=order)
        if loop.hazard == "stream that is not split":
            loader, shard = DataLoader(Stream(data), loop.batch_size), False
        self.loader = engine.prepare_data_loader(
            loader, micro_batch_size=loop.micro_batch_size, shard=shard, lockstep=loop.lockstep
        )
        self.held_out = engine.prepare_data_loader(DataLoader(torch.arange(5 * LENGTH).view(5, LENGTH) % CODES, 3))
        self.log = {"losses": [], "norms": [], "weights": [], "labels": []}

    def prepare_optimizer(self, parameters, start):
        if self.loop.hazard == "statistic of all parameters":
            return self.engine.prepare_optimizer(Momentum(parameters, normalised=True))
        if self.loop.optimizer == "Muon":
            groups = [([each for each in parameters if (each.ndim == 2) == use], use) for use in (True, False)]
            parameters = [{"params": own, "use_muon": use} for own, use in groups if own]
        optimizer = OPTIMIZERS[self.loop.optimizer](parameters)
        shard_state = True if self.loop.optimizer == "foreign" else None
        return self.engine.prepare_optimizer(optimizer, shard_state=shard_state, in_backward=start.in_backward)

    def train(self, directory, killed_in):
        engine, loop = self.engine, self.loop
        if directory is not None:
            extra = {"log": self.log} | ({} if loop.hazard == "scheduler left out" else {"schedule": self.scheduler})
            first = engine.checkpoint(directory, every=loop.saves_every, extra=extra)
            assert first == (0 if killed_in else loop.killed_in - loop.killed_in % loop.saves_every)
        for step in engine.steps(self.loader, max_steps=STEPS, progress=False):
            self.freeze(step.index)
            for optimizer in self.optimizers:
                self.find_gradients(step)
                if step.index == killed_in:
                    raise Killed
                if step.index == 2 and loop.freezing == "added inside step 2" and optimizer is self.optimizers[-1]:
                    self.add_first_layer()
                result = engine.step(optimizer, clip_norm=loop.clip_norm)
                self.log["losses"].append(result.loss)
                self.log["norms"].append(result.grad_norm or 0.0)
                self.log["weights"].append(result.weight)
            with warnings.catch_warnings(action="ignore"):  # torch's, after a first step that was skipped
                self.scheduler.step()
            if loop.hazard == "schedule by own loss" and step.index == 0:
                self.optimizers[0].param_groups[0]["lr"] /= 1 + self.latest_loss
            if loop.grows_batch and step.index == 2 and loop.loader != "uneven batches" and loop.hazard is None:
                self.loader.set_batch_size(min(loop.batch_size + 3, loop.samples))
            if loop.body == "evaluate":
                self.evaluate()
        with self.ema.applied() if self.ema else nullcontext():
            averaged = copy.deepcopy(engine.full_state_dict(self.model))
        state = {
            "initial": self.initial,
            "averaged": averaged,
            "model": engine.full_state_dict(self.model),
            "optimizers": [without_idle_velocity(engine.full_state_dict(each)["state"]) for each in self.optimizers],
            "log": self.log,
        }
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, state)

    def freeze(self, index):
        first, freezing = self.model.first, self.loop.freezing
        if index == 2 and freezing.endswith("at step 2"):
            first.requires_grad_(freezing != "frozen at step 2")
        if index == 2 and freezing == "added at step 2":
            self.add_first_layer()
        if index == 1 and self.loop.hazard == "frozen on one worker":
            self.model.head.bias.requires_grad_(self.engine.rank != 1)

    def add_first_layer(self):
        more = {"use_muon": False} if self.loop.optimizer == "Muon" else {}
        self.optimizers[-1].add_param_group({"params": list(self.model.first.parameters()), **more})

    def find_gradients(self, step):
        engine, body = self.engine, self.loop.body
        if body == "look first":
            with torch.no_grad():
                for codes, noise, _ in step:
                    self.model(codes, noise)
        self.one_pass(step)
        if body == "discard" and step.index % 2:
            engine.discard()
            self.one_pass(step)
        if body == "two passes" and self.loop.loss != "of a drawn batch":  # Means of two batches are refused.
            self.one_pass(step)
        if body == "unscale":
            engine.unscale(*self.optimizers)
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.clamp_(-0.02, 0.02)

    def one_pass(self, step):
        self.latest_loss = 0.0
        if self.loop.loss == "across samples":
            self.engine.backward_global(step, lambda batch: self.model(*batch[:2]).float().mean(1), contrastive)
            return
        if self.loop.loss == "of a drawn batch":
            step = step.over(drawn_batch(self.loop), self.loop.micro_batch_size)
        if self.loop.loss == "sum":
            tokens = max(step.total(lambda batch: (batch[2] != IGNORED).sum()), 1)
            for codes, noise, labels in step:
                loss = F.cross_entropy(self.model(codes, noise).flatten(0, 1), labels.flatten(), reduction="sum")
                self.engine.backward(loss / tokens, reduction="sum")
            return
        for codes, noise, labels in step:
            count = (labels != IGNORED).sum()
            weight = {"samples": None, "tokens": int(count), "tokens in a tensor": count}[self.loop.weight]
            loss = F.cross_entropy(self.model(codes, noise).flatten(0, 1), labels.flatten())
            self.engine.backward(loss, weight=weight)
            self.latest_loss = loss.detach().nan_to_num().item()
            if self.loop.body == "two calls":
                self.engine.backward(self.model(codes, -noise).square().mean(), weight=weight)
            if self.loop.hazard == "break":
                break

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            for codes in self.held_out:
                self.model(codes, 0)
                self.log["labels"] += self.engine.gather(codes[:, 0]).tolist()
        self.model.train()
