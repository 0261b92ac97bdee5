"""Where a step's time goes: `Engine.profile`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from samestep.workers import Workers

_COLUMNS = ("data wait", "compute", "communication", "update", "checkpoint")
_IDLE = nullcontext()


class Stopwatch:
    """Charges time to the innermost open span, or else to compute. It costs nothing until `profile` turns it on."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._seconds: dict[str, float] | None = None
        self._charged = "compute"
        self._since = 0.0

    def span(self, name: str) -> AbstractContextManager[None]:
        return _IDLE if self._seconds is None else self._span(name)

    @contextmanager
    def profile(self, directory: Path) -> Iterator[torch.profiler.profile]:
        if self._seconds is not None:
            raise RuntimeError("engine.profile is running already: use one block at a time")
        directory.mkdir(parents=True, exist_ok=True)
        with torch.profiler.profile() as profiler:
            seconds = self._seconds = defaultdict(float)
            self._since = time.perf_counter()
            try:
                yield profiler
                self._switch("compute")
            finally:
                self._seconds = None
        profiler.export_chrome_trace(str(directory / f"worker-{self._workers.rank}.json"))
        rows = self._workers.exchange("the end of engine.profile", [seconds[column] for column in _COLUMNS])
        if self._workers.is_main:
            table = _table(rows)
            (directory / "summary.txt").write_text(table)
            print(table, end="")

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            with torch.profiler.record_function(f"samestep: {name}"):
                yield
        finally:
            self._switch(outer)

    def _switch(self, name: str) -> str:
        if self._workers.device.type != "cpu":
            # Or a kernel's time would go to whichever span first waits for it.
            torch.accelerator.current_stream(self._workers.device).synchronize()
        now = time.perf_counter()
        if self._seconds is not None:
            self._seconds[self._charged] += now - self._since
        outer, self._charged, self._since = self._charged, name, now
        return outer


def _table(rows: list[list[float]]) -> str:
    lines = ["worker" + "".join(f"{column:>17}" for column in _COLUMNS)]
    for rank, seconds in enumerate(rows):
        lines.append(f"{rank:>6}" + "".join(f"{part:>10.3f} s {part / sum(seconds):>4.0%}" for part in seconds))
    return "\n".join(lines) + "\n"
