"""State in `extra` that is each worker's own."""

from typing import Any

from samestep.checkpoint.in_place import refill_all


class PerWorker:
    """Marks a dict, or an object with `state_dict` and `load_state_dict`, in `extra` as each worker's own.

    Every worker's is stored, and each gets its own back. So the checkpoint loads only on as many workers.
    """

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def state_dict(self) -> Any:
        return self.obj.state_dict() if hasattr(self.obj, "load_state_dict") else dict(self.obj)

    def load_state_dict(self, state: Any) -> None:
        if hasattr(self.obj, "load_state_dict"):
            self.obj.load_state_dict(state)
        else:
            refill_all({"": self.obj}, {"": state}, [], {})
