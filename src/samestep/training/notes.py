"""Adds to an exception from inside a micro-batch a note on how the batch was cut.

An iterator is never shown the exception that ends a loop over it: it is only dropped, as at a `break`. So from then on
we trace the script until its next line, where an exception on its way out can be seen.
"""

import inspect
import sys
from types import FrameType, TracebackType
from typing import Any

from samestep.data.share import MicroBatch

_EVENTS_TO_WAIT = 2


def describe_cut(batch: MicroBatch, index: int) -> str:
    share = batch.share
    which = "a filler" if batch.is_filler else f"micro-batch {batch.place + 1}, of {batch.size} sample(s)"
    return (
        f"samestep: this came from {which}. The {share.samples} samples of step {index} were cut into "
        f"{sum(share.counts)} micro-batch(es) for {len(share.counts)} worker(s). If the model needs larger or even "
        "ones, pass multiple_of= to prepare_data_loader, or drop_last=True to the DataLoader"
    )


class NoteForException:
    """Made while a loop is being left. It does nothing if that was by `break`, or under a debugger."""

    def __init__(self, note: str) -> None:
        if sys.gettrace() is not None:
            return
        self._note, self._earlier_hook = note, sys.excepthook
        self._events_since_line = 0
        self._frames: dict[FrameType, int] = {}  # the script's, each with the instruction that it is at
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if not frame.f_globals.get("__name__", "").startswith(("samestep.training", "contextlib")):
                self._frames[frame], frame.f_trace = frame.f_lasti, self._trace
        sys.excepthook = self._show  # An exception in the script's top level meets no further line.
        sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, arg: Any) -> Any:
        error = arg[1] if event == "exception" else sys.exception()
        noted = self._add_to(error, arg[2] if event == "exception" else error and error.__traceback__)
        # A generator between the script and the step, such as a progress bar's, runs lines while it is closed.
        if self._events_since_line or (event == "line" and not frame.f_code.co_flags & inspect.CO_GENERATOR):
            self._events_since_line += 1
            frame.f_trace_opcodes = frame in self._frames  # A handler has its exception after one instruction.
        if noted or self._events_since_line > _EVENTS_TO_WAIT:
            self._stop()
        return self._trace if frame in self._frames else None

    def _show(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._add_to(error, trace)
        self._stop()
        self._earlier_hook(kind, error, trace)

    def _add_to(self, error: BaseException | None, trace: Any) -> bool:
        while isinstance(error, Exception) and trace is not None:
            if self._frames.get(trace.tb_frame) == trace.tb_lasti:
                if self._note not in getattr(error, "__notes__", ()):
                    error.add_note(self._note)
                return True
            trace = trace.tb_next
        return False

    def _stop(self) -> None:
        sys.settrace(None)
        sys.excepthook = self._earlier_hook
        frames, self._frames = self._frames, {}
        for frame in frames:
            frame.f_trace, frame.f_trace_opcodes = None, False
