"""Joins the values that `engine.gather` got from the workers.

Arrays are joined along their first dimension, and dicts, named tuples and dataclasses field by field. A list or a tuple
holds either fields, as `[x, y]` does, or samples, as a detector's `[{"boxes": ...}, ...]` does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

from samestep.nested import children, map_leaves, rebuild
from samestep.reporting import warn


@dataclass
class Joiner:
    counts: list[int | None]
    """Each worker's number of samples, which is unknown outside a loop over a loader."""
    lists: str | None
    """What the user says that lists hold."""

    def join(self, parts: list[Any], own: Any) -> Any:
        """The workers' `parts` as one value, with its tensors on the devices of this worker's `own`."""
        first = parts[0]
        if all(part is None for part in parts):
            return None
        if not any(map(_has_inside, parts)) or not (first is None or _has_inside(first)):
            return parts
        if len({_layout(part) for part in parts}) > 1:
            raise ValueError(
                "engine.gather needs a value of the same form from every worker, and got "
                f"{', '.join(map(_layout, parts))}: give every key everywhere, with an empty tensor where there is "
                "nothing, or gather a list with one item for each sample"
            )
        if isinstance(first, torch.Tensor | np.ndarray):
            return _join_arrays(parts, own)
        if type(first) in (list, tuple) and self._holds_samples(parts):
            return type(first)(_placed(sample, own) for part in parts for sample in part)
        rows = [[part[key] for key in first] if isinstance(first, Mapping) else children(part) or [] for part in parts]
        owns = children(own) or []
        owns = owns if len(owns) == len(rows[0]) else rows[0]
        return rebuild(first, [self.join(list(column), like) for *column, like in zip(*rows, owns, strict=True)])

    def _holds_samples(self, parts: list[Any]) -> bool:
        """Whether the items are samples and not fields. If they fit both, it warns, and says which it took."""
        is_list, items = type(parts[0]) is list, [item for part in parts for item in part]
        if self.lists is not None and is_list:
            return self.lists == "samples"
        if len({len(part) for part in parts}) > 1 or not any(map(_has_inside, items)):
            return True
        known = None not in self.counts
        pairs = list(zip(parts, self.counts, strict=True))
        fits_samples = known and all(len(part) == count for part, count in pairs)
        fits_fields = known and all(_has_rows(item, count) for part, count in pairs for item in part)
        if len({_kind(item) for item in items}) > 1:
            # Samples are alike, apart from empty ones. Fields differ from each other, but not between workers.
            kinds = {tuple(map(_kind, part)) for part in parts}
            unlike_arrays = len(kinds) == 1 and all(_is_array(item) and 0 not in item.shape for item in items)
            if not known and len(kinds) > 1 and is_list:
                return self._guess(parts, samples=any(len(set(map(_layout, c))) > 1 for c in zip(*parts, strict=True)))
            return fits_samples and not fits_fields and not unlike_arrays
        if fits_samples != fits_fields:
            return fits_samples
        are_records = not _is_array(items[0]) and type(items[0]) is not list
        if fits_samples and type(items[0]) is list and all(isinstance(each, Number) for each in items[0]):
            return self._guess(parts, samples=is_list) if self.lists is None else False
        if not is_list and not (are_records and fits_samples and self.lists is None):
            return False
        if are_records and (len(parts[0]) == 1 or (known and not fits_fields) or not any(map(_has_columns, items))):
            return True
        return self._guess(parts, samples=are_records)

    def _guess(self, parts: list[Any], *, samples: bool) -> bool:
        if len(parts) > 1:
            warn(
                f"engine.gather cannot tell whether a {type(parts[0]).__name__} of {len(parts[0])} holds samples or "
                f"fields, and took them for {'samples' if samples else 'fields'}: pass a list, with lists='samples' "
                "if each item is one sample, or lists='fields' if each has a row for every sample, as in [x, y]"
            )
        return samples


def _join_arrays(parts: list[Any], own: Any) -> Any:
    are_tensors = isinstance(parts[0], torch.Tensor)
    if are_tensors:
        parts = [part.detach().to(getattr(own, "device", part.device)) for part in parts]
    parts = [part if part.ndim else part[None] for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:
        return [sample for part in parts for sample in part]
    return torch.cat(parts) if are_tensors else np.concatenate(parts)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _has_inside(value: Any) -> bool:
    return _is_array(value) or children(value) is not None


def _has_columns(record: Any) -> bool:
    """Whether a record holds something that could have a row for each sample."""
    return any(item.ndim if _is_array(item) else _has_inside(item) for item in children(record) or [])


def _layout(value: Any) -> str:
    """What must be the same on all workers for their values to be joined."""
    if isinstance(value, Mapping):
        return f"the keys {sorted(map(str, value))}"
    if _is_array(value):
        return "an array"
    return "a list" if isinstance(value, list | tuple) else f"a {type(value).__name__}"


def _kind(value: Any) -> Any:
    """What the samples of one batch have in common, whatever their sizes."""
    if _is_array(value):
        return value.dtype, value.ndim
    if type(value) is list:
        return list, type(value[0]) if value else None
    return _layout(value)


def _has_rows(value: Any, rows: int | None) -> bool:
    if hasattr(value, "shape"):
        return tuple(value.shape[:1]) == (rows,)
    items = children(value)
    if not items:
        return False
    is_column = isinstance(items[0], str) or (type(value) is list and isinstance(items[0], Number))
    return len(items) == rows if is_column else all(_has_rows(item, rows) for item in items)


def _placed(sample: Any, own: Any) -> Any:
    device = next((item.device for item in children(own) or [] if isinstance(item, torch.Tensor)), None)
    return map_leaves(lambda tensor: tensor.detach().to(device), sample, torch.is_tensor)
