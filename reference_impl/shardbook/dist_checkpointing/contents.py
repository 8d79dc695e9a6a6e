"""Look inside a value of the common state, at all that pickling it would save."""

import contextlib
import enum
import io
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from shardbook import limits
from shardbook.dist_checkpointing.dict_utils import Path

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LOOKED_AT_WHOLE = (torch.Tensor, np.generic, enum.Enum, io.BytesIO, set, frozenset, type, types.FunctionType)


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What `value` holds, by key, index or attribute. None for a value that is looked at whole."""
    if type(value) in SCALARS or isinstance(value, _LOOKED_AT_WHOLE):
        return None
    if isinstance(value, np.ndarray):
        return enumerate(value.flat) if value.dtype.hasobject else None
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)):
        return None if SCALARS.issuperset(map(type, value)) else enumerate(value)
    with contextlib.suppress(Exception):  # whatever cannot be pickled is refused when it is saved
        if isinstance(reduced := value.__reduce_ex__(2), str):  # it is saved by its name, as a dtype is
            return None
        recipe: list[Any] = [*reduced, None, None, None]
        arguments, state, items, entries = recipe[1:5]
        is_slotted = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
        attributes = (
            (state[0] or {}) | state[1] if is_slotted else state if isinstance(state, dict) else {"state": state}
        )
        return [("arguments", arguments), *attributes.items(), *enumerate(items or ()), *(entries or ())]
    return None


def contents(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any, bool]]:
    """`value` and all that it holds: each one's path, itself, and whether it is a leaf. Nothing is entered twice."""
    pending, seen = [(path, value)], {}
    while pending:
        path, value = pending.pop()
        if id(value) in seen or len(path) > limits.PICKLE_DEPTH:
            continue
        inside = _children(value)
        yield path, value, inside is None
        if inside is not None:
            if not isinstance(value, tuple):  # equal tuples are one object on some ranks and two on others
                seen[id(value)] = value
            pending += [((*path, key), child) for key, child in inside]
