"""The parameter shapes that optimizers are timed on."""

import math

import torch


def transformer(width: int, layers: int, vocabulary: int = 50257, context: int = 1024) -> list[tuple[int, ...]]:
    """GPT-2's layout, with the head tied to the embedding."""
    norm = [(width,), (width,)]
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*norm, *norm, *(shape for rows, columns in linears for shape in ((rows, columns), (rows,)))]
    return [(vocabulary, width), (context, width), *block * layers, *norm]


SHAPES = {
    "gpt2": transformer(768, 12),
    "30m": transformer(768, 4, vocabulary=2048),
    "1b": transformer(2048, 18),
    "small": [(32, 32), (32,)] * 1000,
}


def parameters(shapes: str, dtype: torch.dtype, device: torch.device) -> list[torch.nn.Parameter]:
    """Weights and gradients of a typical size."""
    generator = torch.Generator(device).manual_seed(0)
    # Drawing every number afresh would take longer than the benchmark.
    pool = torch.randn(1_000_003, generator=generator, device=device)

    def filled(shape: tuple[int, ...], values: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        for piece in tensor.view(math.prod(shape)).split(len(values)):
            piece.copy_(values[: len(piece)])
        return tensor

    weights, grads = pool * 0.02, pool.flip(0) * 1e-3
    params = [torch.nn.Parameter(filled(shape, weights)) for shape in SHAPES[shapes]]
    for param in params:
        param.grad = filled(param.shape, grads)
    return params
