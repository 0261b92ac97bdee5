"""Sums gradients over workers in flat buckets, overlapped with the last backward pass.

Workers must start the same collectives in the same order before any of them knows which gradients this step has.
So they start those that the like step needed last time, then tell each other what really happened, and reduce the
rest: gradients that nobody expected, and those that a further backward pass brought too late.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.parallel.flat import Flat, fill, in_buckets
from samestep.parallel.sums import Sums, indices_of, mask_of
from samestep.scalars import Scalar
from samestep.workers import Workers
from samestep.workers.messages import wait

_MOST_CALLS = 64  # of backward on a last micro-batch that a forecast can count


class Forecast(NamedTuple):
    """What a step is expected to do. All workers hold the same one."""

    parameters: int = 0  # as a mask
    calls: int = 0  # of backward on a worker's last micro-batch


class Bucket(Flat):
    """The gradients of some parameters, reduced by one collective."""

    def __init__(self, indices: list[int], likes: Sequence[torch.Tensor], dtype: torch.dtype | None) -> None:
        super().__init__(likes, None if likes[0].is_complex() else dtype)
        self.indices = indices
        self.missing: set[int] = set()
        self._work: Any = None

    def start(self, gradients: Sequence[torch.Tensor | None], workers: Workers) -> None:
        for index, view in zip(self.indices, self.views, strict=True):
            fill(view, gradients[index])
        # .data, so that this counts as no edit of .grad.
        self._work = dist.all_reduce(self.buffer.data, group=workers.gradient_group, async_op=True)

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            wait(work)


class Layout:
    """Buckets for a set of parameters, in the order in which a backward pass is likely to fill them."""

    def __init__(self, mask: int, parameters: list[torch.Tensor], dtype: torch.dtype | None, limit: int) -> None:
        self.mask = mask
        groups = in_buckets(((index, parameters[index]) for index in reversed(indices_of(mask))), dtype, limit)
        self.buckets = [Bucket(group, [parameters[index] for index in group], dtype) for group in groups]
        self.slots = {
            index: (number, view)
            for number, bucket in enumerate(self.buckets)
            for index, view in zip(bucket.indices, bucket.views, strict=True)
        }


class BucketSums(Sums):
    def __init__(self, workers: Workers, accum_dtype: torch.dtype | None) -> None:
        super().__init__(accum_dtype)
        self._workers = workers
        # Steps are told apart by the optimizers of the step before, which follows a GAN's two halves.
        self._previous = ""
        self._forecasts: dict[str, Forecast] = {}
        self._layouts: dict[str, Layout] = {}
        self._current = self._layout()
        self._begin_step()

    def backward(self, loss: torch.Tensor, factor: Scalar, place: int, is_last: bool) -> None:
        self._calls += is_last
        self._overlapping = is_last and self._calls == self._forecast().calls
        if self._overlapping:
            for bucket in self._layout().buckets:
                bucket.missing = {index for index in bucket.indices if self.parameters[index].requires_grad}
        super().backward(loss, factor, place, is_last)

    def flags(self) -> tuple[int, int]:
        super().flags()
        gradients = [parameter.grad for parameter in self.parameters]
        self._start_ready(gradients, everything=True)
        present = mask_of(index for index, each in enumerate(gradients) if each is not None) | mask_of(self._late)
        calls = (1 << min(self._calls, _MOST_CALLS)) - 1  # In unary, so that "or" takes the largest.
        size = len(self.parameters)
        flags = present | mask_of(self._late) << size | mask_of(self._sparse) << 2 * size | calls << 3 * size
        return flags, 3 * size + _MOST_CALLS

    def reduce(self, flags: int, wanted: int) -> None:
        size, layout = len(self.parameters), self._layout()
        present, late, sparse = (flags >> part * size & wanted for part in range(3))
        rest = Layout(present & ~layout.mask | late, self.parameters, self.accum_dtype, self.bucket_bytes)
        if rest.buckets:
            own = [self._late.get(i) if i in layout.slots else p.grad for i, p in enumerate(self.parameters)]
            for bucket in rest.buckets:
                bucket.start(own, self._workers)
        for bucket in layout.buckets + rest.buckets:
            bucket.wait()
        for index in indices_of(present):
            total, *more = (each.slots[index][1] for each in (layout, rest) if index in each.slots)
            if more:
                total.add_(more[0])
            self.parameters[index].grad = total.to_sparse(1) if sparse >> index & 1 else total

        # A parameter that only some steps use (an expert) stays expected for as long as it is trained.
        idle = indices_of(layout.mask & wanted & ~present)
        expected = present | mask_of(index for index in idle if self.parameters[index].requires_grad)
        self._forecasts[self._previous] = Forecast(expected, (flags >> 3 * size).bit_length())
        self._begin_step()

    def clear(self, stepped: str = "") -> None:
        if self._started:
            for bucket in self._layout().buckets:
                bucket.wait()
        super().clear()
        if stepped:
            self._forecasts.setdefault(stepped, self._forecast())
            self._previous = stepped
        self._begin_step()

    def state_dict(self) -> dict[str, Any]:
        """The forecasts decide the order of additions, so an exact resume needs them."""
        forecasts = {key: [f"{mask:x}", calls] for key, (mask, calls) in self._forecasts.items()}
        return {"parameters": len(self.parameters), "previous": self._previous, "forecasts": forecasts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("parameters") == len(self.parameters):
            self._previous = state["previous"]
            self._forecasts = {key: Forecast(int(mask, 16), calls) for key, (mask, calls) in state["forecasts"].items()}

    def _begin_step(self) -> None:
        self._calls = 0
        self._overlapping = False
        self._started = 0
        self._late: dict[int, torch.Tensor] = {}
        self._sparse: set[int] = set()

    def _forecast(self) -> Forecast:
        return self._forecasts.get(self._previous, Forecast())

    def _layout(self) -> Layout:
        mask = self._forecast().parameters
        layout = self._layouts.get(self._previous)
        if layout is None or layout.mask != mask:
            same = [other for other in self._layouts.values() if other.mask == mask]
            layout = same[0] if same else Layout(mask, self.parameters, self.accum_dtype, self.bucket_bytes)
            self._layouts[self._previous] = layout
        return layout

    def _run(self, loss: torch.Tensor) -> None:
        assert self._sums is not None
        self._current = self._layout()
        loss.backward()
        if self._overlapping:
            self._start_ready(self._sums, everything=True)

    def _arrive(self, index: int, gradient: torch.Tensor) -> None:
        assert self._sums is not None
        if gradient.is_sparse:
            self._sparse.add(index)
        if index not in self._current.slots:
            super()._arrive(index, gradient)
            return
        number, view = self._current.slots[index]
        if number < self._started:
            self._late[index] = self._add(self._late.get(index), gradient)
            return
        if self._sums[index] is None:
            fill(view, gradient)
            self._sums[index] = view
        else:
            super()._arrive(index, gradient)
        if self._overlapping:
            missing = self._current.buckets[number].missing
            missing.discard(index)
            if not missing:
                self._start_ready(self._sums)

    def _start_ready(self, gradients: Sequence[torch.Tensor | None], everything: bool = False) -> None:
        for bucket in self._layout().buckets[self._started :]:
            if bucket.missing and not everything:
                return
            bucket.start(gradients, self._workers)
            self._started += 1
