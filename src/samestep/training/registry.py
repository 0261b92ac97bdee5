"""Names what an engine prepares, and sees that nothing is prepared twice."""

import weakref
from collections.abc import Container
from itertools import chain, count
from typing import Any, ClassVar


class Registry:
    # Across engines, since two of them would fight over one model's gradients. An engine that is gone lets go.
    _owners: ClassVar[weakref.WeakKeyDictionary[Any, "weakref.ref[Registry]"]] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.closed = False

    def name_for(self, kind: str, name: str | None, taken: Container[str], item: Any = None) -> str:
        """The name for the next of a kind: the user's, or "model", "model2" and so on."""
        if self.closed:
            raise RuntimeError(f"this {kind} would miss the resume: prepare everything before engine.checkpoint")
        if item is not None and self._is_prepared(item):
            raise ValueError(f"this {kind} is prepared already: use what the first prepare call returned")
        if name is None:
            return next(each for each in chain([kind], (f"{kind}{number}" for number in count(2))) if each not in taken)
        if not isinstance(name, str) or not name:
            raise ValueError(f"name={name!r} must be a string that is not empty")
        if name in taken:
            raise ValueError(f"another {kind} is named {name!r} already: give each its own name")
        return name

    def add(self, *items: Any) -> None:
        for item in items:
            self._owners[item] = weakref.ref(self)

    def _is_prepared(self, item: Any) -> bool:
        return item in self._owners and self._owners[item]() is not None
