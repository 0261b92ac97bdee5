"""What a step reports, and the watch on steps that are skipped."""

from collections.abc import Iterator
from typing import Any

import torch

from samestep.scalars import Flag, Scalar, is_capturing, on_device


class StepResult:
    """What `Engine.step` did, alike on all workers. On a GPU, reading a field waits for that step to finish."""

    __slots__ = ("_grad_norm", "_loss", "_loss_scale", "_skipped", "_weight")
    _fields = ("loss", "weight", "grad_norm", "skipped", "loss_scale")

    def __init__(
        self, loss: Scalar, weight: Scalar, grad_norm: Scalar | None, skipped: Flag, loss_scale: Scalar
    ) -> None:
        self._loss, self._weight, self._grad_norm = loss, weight, grad_norm
        self._skipped, self._loss_scale = skipped, loss_scale

    @property
    def loss(self) -> float:
        """The losses' weighted mean over the global batch, or their sum. A mean of total weight 0 is NaN."""
        return float(self._loss)

    @property
    def weight(self) -> float:
        """The total weight: samples, or whatever `backward`'s `weight` counts."""
        return float(self._weight)

    @property
    def grad_norm(self) -> float | None:
        """The norm of the mean gradient before clipping; `None` if neither clipping nor a loss scale needed it."""
        return None if self._grad_norm is None else float(self._grad_norm)

    @property
    def skipped(self) -> bool:
        """Whether weights and optimizer state were left untouched: the norm was not finite, or the weight 0."""
        return bool(self._skipped)

    @property
    def loss_scale(self) -> float:
        """The loss scale that this step ran with; 1 if there is none."""
        return float(self._loss_scale)

    def _numbers(self) -> tuple[Any, ...]:
        """The fields as they are kept, which waits for no GPU."""
        return self._loss, self._weight, self._grad_norm, self._skipped, self._loss_scale

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, field) for field in self._fields)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == tuple(other) if isinstance(other, StepResult) else NotImplemented

    def __repr__(self) -> str:
        return f"StepResult({', '.join(f'{field}={getattr(self, field)!r}' for field in self._fields)})"


class Skips:
    """Counts skipped steps, and ends a run that does nothing else."""

    MOST_IN_A_ROW = 50  # A dynamic loss scale has fallen from 2¹⁶ to 2⁻³⁴ by then.

    def __init__(self, device: torch.device | None) -> None:
        """`device` is where the counts are kept, or `None` for the host."""
        self.total: Scalar = 0.0 if device is None else on_device(0.0, device)
        self._in_a_row: Scalar = self.total * 0
        self._steps = 0
        self._copy: tuple[torch.Tensor, Any] | None = None

    def count(self, result: StepResult) -> None:
        skipped = result._skipped
        # A tensor changes in place, so that a captured CUDA graph goes on counting.
        self.total += skipped
        self._in_a_row += 1
        self._in_a_row *= skipped
        if self._known_run() >= self.MOST_IN_A_ROW:
            self._in_a_row *= 0
            self._copy = None
            raise FloatingPointError(
                f"{self.MOST_IN_A_ROW} steps in a row were skipped, because their gradients were not finite or their "
                "weight was 0: look for NaN in the data, the loss and the weights, lower the learning rate or a static "
                "loss_scale, or use precision='bf16' instead of 'fp16'"
            )

    def _known_run(self) -> float:
        """On a GPU, the count as it was copied to the host many steps ago: the present one would make us wait."""
        run = self._in_a_row
        if not isinstance(run, torch.Tensor) or run.is_cpu:
            return float(run)
        self._steps += 1
        if self._steps % self.MOST_IN_A_ROW or is_capturing():
            return 0
        earlier = self._copy
        self._copy = run.to("cpu", non_blocking=True), torch.accelerator.current_stream(run.device).record_event()
        if earlier is None:
            return 0
        earlier[1].synchronize()
        return float(earlier[0])
