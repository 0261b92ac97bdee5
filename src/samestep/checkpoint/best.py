"""`best=`: one more checkpoint in a run's directory, of the step at which a logged value was best."""

import math
from collections.abc import Mapping
from typing import Any

from samestep.checkpoint import store
from samestep.checkpoint.format import read_manifest
from samestep.checkpoint.regions import DamagedFileError
from samestep.checkpoint.run import Run, on_main
from samestep.checkpoint.storage import Location, Options
from samestep.checkpoint.writer import save
from samestep.reporting import warn

DIRECTORY = "best"


class Best:
    """The value to beat stands in that checkpoint's own manifest, so no crash can part the two."""

    def __init__(self, best: Any, options: Options) -> None:
        pair = (best, "min") if isinstance(best, str) else best
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) and pair[1] in ("min", "max")
        ):
            raise ValueError(f"best={best!r} must name a logged value, as 'val_loss' or ('accuracy', 'max') do")
        self.name: str = pair[0]
        self._mode: str = pair[1]
        self._options = options
        self._value: float | None = None
        self._was_logged = False

    def look(self, run: Run, directory: Location) -> None:
        self._value = on_main(run.workers, "engine.checkpoint", lambda: self._stored_value(directory / DIRECTORY))

    def is_beaten_by(self, logged: Mapping[str, float]) -> bool:
        """Of equal values the first stays, and NaN beats none."""
        self._was_logged |= self.name in logged
        if math.isnan(value := logged.get(self.name, math.nan)):
            return False
        return self._value is None or (value < self._value if self._mode == "min" else value > self._value)

    def save(self, run: Run, directory: Location, value: float) -> None:
        """Not in the background, or a last save could overtake it."""
        header = {"best": {"name": self.name, "mode": self._mode, "value": repr(value)}}
        save(run, directory / DIRECTORY, run.extra, self._options, header)
        self._value = value

    def warn_if_never_logged(self) -> None:
        if self._value is None and not self._was_logged:
            self._was_logged = True
            warn(f"best={self.name!r} has kept nothing, since no step has called engine.log({{{self.name!r}: ...}})")

    def _stored_value(self, path: Location) -> float | None:
        store.check_destination(path)
        if not store.is_checkpoint(path):
            return None
        try:
            stored = read_manifest(path).get("best")
        except DamagedFileError as error:
            warn(f"{error}. It is kept as {store.set_aside(path, 'damaged').name}, and the best is sought anew")
            return None
        if stored is None or (stored["name"], stored["mode"]) != (self.name, self._mode):
            why = "by engine.save" if stored is None else f"for the {stored['mode']} of {stored['name']!r}"
            raise FileExistsError(f"{path} was saved {why}, and best={self.name!r} would replace it: move it away")
        return float(stored["value"])
