"""Shows a run's progress: a bar on a terminal, and a plain line now and then in a log."""

import shutil
import sys
import time
from collections.abc import Callable, Mapping

from tqdm import tqdm

from samestep.reporting import printable
from samestep.scalars import Scalar
from samestep.training.result import StepResult

_BAR_SECONDS = 0.25
_LOG_SECONDS = 10.0
_BAR = "{n_fmt}/{total_fmt} |{bar}| {remaining}{postfix}"  # Short, so that it fits 80 columns.


class Progress:
    def __init__(self, done: int, last_step: Callable[[], int | None], logged: Mapping[str, float]) -> None:
        """`last_step` is asked again and again, since a loader's batch size may change. So may `logged`."""
        self._last_step, self._logged, total = last_step, logged, last_step()
        self._bar = None
        if sys.stderr.isatty():
            layout = _BAR if total else "step {n_fmt}{postfix}"
            # tqdm would hide the bar on a terminal that gives its size as 0, as those of some containers do.
            columns, lines = shutil.get_terminal_size()
            self._bar = tqdm(initial=done, total=total, ncols=columns, nrows=lines, bar_format=layout)
        self._samples = 0
        self._shown = time.monotonic()
        self._due = 0.0
        self._unshown: tuple[int, StepResult | None, Scalar] | None = None

    def update(self, done: int, samples: int, result: StepResult | None, skipped: Scalar) -> None:
        """Reads `result` only when it is time to show it, since that waits for a GPU."""
        self._samples += samples
        self._unshown = done, result, skipped
        if time.monotonic() >= self._due:
            self._show()

    def close(self) -> None:
        self._show()
        if self._bar is not None:
            self._bar.close()

    def _show(self) -> None:
        if self._unshown is None:
            return
        done, result, skipped = self._unshown
        facts, total = [], self._last_step()
        if result is not None:
            facts.append(f"loss {result.loss:.4f}")
        facts += [f"{printable(name)} {value:.4g}" for name, value in self._logged.items()]
        if result is not None and result.grad_norm is not None:
            facts.append(f"grad norm {result.grad_norm:.3g}")
        now = time.monotonic()
        facts += [f"{self._samples / max(now - self._shown, 1e-9):,.0f} samples/s", f"{int(skipped)} skipped"]
        if self._bar is None:
            print(f"step {done}{f'/{total}' if total else ''}: {', '.join(facts)}", file=sys.stderr)
        else:
            self._bar.n, self._bar.total = done, total
            self._bar.set_postfix_str(", ".join(facts))
        self._samples, self._shown, self._unshown = 0, now, None
        self._due = now + (_LOG_SECONDS if self._bar is None else _BAR_SECONDS)
