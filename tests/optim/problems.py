"""Parameters, gradients and optimizer settings that the tests of optimizers and kernels share."""

import torch

from samestep import optim

SHAPES = [(5,), (), (0, 3), (7, 147), (4, 64), (3, 4, 3, 3)]

RULES = {
    "sgd": (optim.SGD, {"lr": 0.01}),
    "sgd-momentum": (optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    "adamw": (optim.AdamW, {"lr": 0.01}),
    "amsgrad": (optim.Adam, {"lr": 0.01, "amsgrad": True, "weight_decay": 0.01}),
    "rmsprop": (optim.RMSprop, {"lr": 0.001}),
    "rmsprop-centered": (optim.RMSprop, {"lr": 0.001, "centered": True, "momentum": 0.5, "tf_variant": True}),
    "lamb": (optim.LAMB, {"lr": 0.01}),
}

FORMATS = {
    "fp32": (torch.float32, {}),
    "fp32-int8": (torch.float32, {"state_dtype": torch.int8}),
    "bf16+16-fp32": (torch.bfloat16, {}),
    "bf16+8-int8": (torch.bfloat16, {"master_bits": 24, "state_dtype": torch.int8}),
    "bf16-fp16": (torch.bfloat16, {"master_bits": 16, "state_dtype": torch.float16}),
    "fp16+16-bf16": (torch.float16, {"state_dtype": torch.bfloat16}),
    "fp16+8-fp16": (torch.float16, {"master_bits": 24, "state_dtype": torch.float16}),
    "fp16-bf16": (torch.float16, {"master_bits": 16, "state_dtype": torch.bfloat16}),
}


def make_params(shapes=SHAPES, dtype=torch.float32):
    """The same values in every type: they are exact in bfloat16 and float16."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randint(-200, 200, shape, generator=generator) / 128 for shape in shapes]
    return [torch.nn.Parameter(value.to(dtype)) for value in values]


def gradients(params, step):
    generator = torch.Generator().manual_seed(1000 + step)
    return [(torch.randint(-200, 256, p.shape, generator=generator) / 256).to(p.dtype) for p in params]


def set_grads(params, step, times=1):
    for param, grad in zip(params, gradients(params, step), strict=True):
        param.grad = grad * times


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, **step_options):
    """`steps` is a count, or a range to go on with. Returns the optimizer."""
    for step in range(steps) if isinstance(steps, int) else steps:
        set_grads(params_of(optimizer), step)
        optimizer.step(**step_options)
    return optimizer


def build(rule, format="fp32", shapes=SHAPES, **options):
    (cls, rule_options), (dtype, format_options) = RULES[rule], FORMATS[format]
    return cls(make_params(shapes, dtype), **rule_options | format_options | options)


def weights(optimizer):
    return torch.cat([param.detach().flatten() for param in params_of(optimizer)])


def snapshot(optimizer):
    """Every byte of the weights and the state, by logical index."""

    def raw(tensor):
        return tensor.dtype, tuple(tensor.shape), bytes(tensor.detach().flatten().clone().view(torch.uint8).numpy())

    return [
        (raw(param), {key: raw(value) for key, value in optimizer.state.get(param, {}).items()})
        for param in params_of(optimizer)
    ]
