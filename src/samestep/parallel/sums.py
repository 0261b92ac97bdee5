"""Adds up one worker's gradients over its micro-batches. Subclasses add them up over workers too."""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from samestep.parallel.flat import BUCKET_BYTES
from samestep.scalars import Scalar, is_one
from samestep.tensors import trainable


def mask_of(indices: Iterable[int]) -> int:
    """A set of parameters as the bits of one number, which is how workers tell each other of them."""
    return sum(1 << index for index in indices)


def indices_of(mask: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]


def can_train(parameter: torch.Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def weigh(gradient: torch.Tensor, factor: Scalar) -> torch.Tensor:
    """Multiplies a gradient in place. One whose factor is 0 becomes 0, even if it was NaN."""
    values = gradient._values() if gradient.is_sparse else gradient
    if isinstance(factor, torch.Tensor):
        factor = factor.to(values.device)
        values.masked_fill_(factor == 0, 0)
    elif factor == 0:
        values.zero_()
    values.mul_(factor)
    return gradient


class Sums:
    """Takes each gradient as autograd finishes it. Between backward passes the sums are the parameters' `.grad`.

    A step goes: any number of `backward`s; `flags`, which the caller combines over workers with a bitwise or;
    `reduce`; `clear`.
    """

    needs_every_backward = False
    per_worker = False

    def __init__(self, accum_dtype: torch.dtype | None) -> None:
        self.accum_dtype = accum_dtype
        self.bucket_bytes = BUCKET_BYTES
        self.parameters: list[torch.Tensor] = []
        self.index: dict[torch.Tensor, int] = {}
        self.absorbed: set[int] = set()  # whose optimizer takes their gradients itself
        self._sums: list[torch.Tensor | None] | None = None  # during a backward pass
        self._factor: Scalar | None = None
        self._left: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Takes charge of these parameters' gradients, also of those that are frozen for now."""
        for parameter in parameters:
            if parameter in self.index:
                continue
            self.index[parameter] = len(self.parameters)
            self.parameters.append(parameter)
            parameter.grad = None
            if not can_train(parameter):
                continue
            if self.accum_dtype is not None:
                parameter.grad_dtype = None
            hook = partial(_on_gradient, weakref.ref(self), self.index[parameter])
            with trainable(parameter):
                parameter.register_post_accumulate_grad_hook(hook)

    def begin_pass(self, counts: Sequence[int]) -> None:
        """All workers start on a step's micro-batches, of which each has `counts[rank]`."""

    def end_step(self) -> None:
        """The body of a `steps` loop has ended, with no gradient pending."""

    def backward(self, loss: torch.Tensor, factor: Scalar, place: int, is_last: bool) -> None:
        """Adds `factor` times the gradient of `loss`, for the micro-batch at `place` in the global batch."""
        self._sums, self._factor = self._take(), None if is_one(factor) else factor
        try:
            self._run(loss)
        except RuntimeError as error:
            if "retain_graph" in str(error):
                error.add_note(
                    "engine.backward keeps no graph: add up the losses of one forward pass, and call it once"
                )
            raise
        finally:
            sums, self._sums = self._sums, None
            for parameter, total in zip(self.parameters, sums, strict=True):
                if total is not None:
                    parameter.grad = total
                    self._left.append((parameter, total, total._version))

    def flags(self) -> tuple[int, int]:
        """What the other workers must know before `reduce`, as bits, and how many bits that is."""
        self._check_untouched()
        return 0, 0

    def reduce(self, flags: int, wanted: int) -> None:
        """Makes `.grad` the sum over all workers for the `wanted` parameters, and `None` if no worker has one."""

    def clear(self, stepped: str = "") -> None:
        """Drops all gradients. `stepped` names the optimizers that used them."""
        self._left = []
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def check_state(self, state: dict[str, Any]) -> None:
        """Any state fits: it only tells when to start reducing."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _check_untouched(self) -> None:
        """What an edit does to one worker's partial sum depends on how many workers there are."""
        left, self._left = self._left, []
        for parameter, total, version in left:
            if parameter.grad is None:
                raise RuntimeError(
                    "a gradient was cleared in the middle of a step, which loses earlier micro-batches: leave out "
                    "zero_grad, since engine.step clears all gradients. To drop one, call engine.unscale first"
                )
            if parameter.grad is not total or total._version != version:
                raise RuntimeError(
                    "a gradient was changed while it was still one worker's scaled sum: call engine.unscale(optimizer) "
                    "before editing .grad, or clip with engine.step(optimizer, clip_norm=...)"
                )

    def _take(self) -> list[torch.Tensor | None]:
        self._check_untouched()
        sums = [parameter.grad for parameter in self.parameters]
        for parameter, total in zip(self.parameters, sums, strict=True):
            if total is not None:
                parameter.grad = None
        return sums

    def _run(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _arrive(self, index: int, gradient: torch.Tensor) -> None:
        assert self._sums is not None
        self._sums[index] = self._add(self._sums[index], gradient)

    def _add(self, total: torch.Tensor | None, gradient: torch.Tensor) -> torch.Tensor:
        if total is None:
            return gradient if self.accum_dtype is None or gradient.is_complex() else gradient.to(self.accum_dtype)
        return gradient + total if total.is_sparse and not gradient.is_sparse else total.add_(gradient)


def _on_gradient(owner: "weakref.ref[Sums]", index: int, parameter: torch.Tensor) -> None:
    sums = owner()
    if sums is None:  # The engine is gone, and the model is a plain one again.
        return
    if sums._sums is None:
        sums.clear()
        raise RuntimeError(
            "loss.backward() was called on a prepared model, which would skip the weighting, the loss scale and the "
            "other workers: call engine.backward(loss) instead. This step's gradients were dropped"
        )
    gradient = parameter.grad
    if gradient is not None and index not in sums.absorbed:
        parameter.grad = None
        sums._arrive(index, gradient if sums._factor is None else weigh(gradient, sums._factor))
