"""Moving averages in a checkpoint. Each tensor is stored by rows, so any workers under any strategy can load it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from samestep.checkpoint.format import Reader
from samestep.checkpoint.layout import local_rows
from samestep.reporting import listing
from samestep.tensors import is_dtensor, row_count

if TYPE_CHECKING:
    from samestep.checkpoint.capture import Snapshot


class Average(Protocol):
    """A moving average of some parameters, sharded as their optimizer state is."""

    parameters: dict[str, Tensor]

    def state_dict(self) -> dict[str, Any]:
        """Two counts, and by key the `weights` that have an average: this worker's rows, or `None` if it has none."""

    def restore(self, updates: int, attempts: int, keys: Iterable[str], read: Callable[[Tensor], Tensor]) -> None:
        """Replaces everything. `read(parameter)` gives this worker's rows of an average."""


def capture_average(
    snapshot: "Snapshot", average: Average, rows: dict[Tensor, range], path: str, writer: int
) -> dict[str, Any]:
    """Register its tensors, and return its entry in the manifest, which is the same on all workers."""
    state = average.state_dict()
    for key, tensor in state["weights"].items():
        parameter = average.parameters[key]
        own, total = rows.get(parameter), row_count(parameter.shape)
        if own is None:
            snapshot.add(tensor, f"{path}/{key}", writer=writer)
        elif own:
            snapshot.add(tensor, f"{path}/{key}", writer=snapshot.rank, rows=own if parameter.ndim else None, of=total)
    return state | {"weights": {key: f"{path}/{key}" for key in state["weights"]}}


def plan_average_load(
    reader: Reader, name: str, average: Average, rows: dict[Tensor, range], stored: dict[str, Any] | None
) -> Callable[[], None]:
    """Check the fit, and return what loads it once `rows` are final. With nothing `stored`, it starts anew."""
    stored = stored or {"updates": 0, "attempts": 0, "weights": {}}
    if unknown := [key for key in stored["weights"] if key not in average.parameters]:
        raise ValueError(f"the stored moving average {name!r} is of {listing(unknown)}, which its model here lacks")
    names = {average.parameters[key]: tensor for key, tensor in stored["weights"].items()}
    for parameter, tensor in names.items():
        if (shape := reader.tensors[tensor]["shape"]) != list(parameter.shape):
            raise ValueError(f"{tensor} has shape {list(parameter.shape)} here and {shape} in the checkpoint")

    def read(parameter: Tensor) -> Tensor:
        own = local_rows(parameter) if is_dtensor(parameter) else rows.get(parameter)
        return reader.read(names[parameter], own if parameter.ndim else None)

    return partial(average.restore, stored["updates"], stored["attempts"], stored["weights"], read)
