"""Look inside a value of the common state, through tuples, namespaces and other objects too."""

import collections
import dataclasses
import enum
import pathlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardbook.dist_checkpointing.dict_utils import Path

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What `value` holds, by key, index or attribute. None for a value that is looked at whole."""
    if type(value) in SCALARS or isinstance(value, (torch.Tensor, enum.Enum, pathlib.PurePath, types.ModuleType)):
        return None
    if isinstance(value, (dict, types.MappingProxyType)):
        return value.items()
    if isinstance(value, (list, tuple, collections.deque)):
        return None if SCALARS.issuperset(map(type, value)) else enumerate(value)
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):  # it has slots
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None if callable(value) else getattr(value, "__dict__", {}).items() or None


def contents(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any, bool]]:
    """`value` and all that it holds: each one's path, itself, and whether it is a leaf."""
    pending, seen = [(path, value)], {}
    while pending:
        path, value = pending.pop()
        inside = _children(value)
        yield path, value, inside is None
        if inside is not None and id(value) not in seen:
            if not isinstance(value, tuple):  # equal tuples are one object on some ranks and two on others
                seen[id(value)] = value
            pending += [((*path, key), child) for key, child in inside]
