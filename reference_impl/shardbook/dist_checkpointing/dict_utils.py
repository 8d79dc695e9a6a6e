"""Walk, split and merge nested dicts and lists. Anything else, tuples included, is a leaf."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from shardbook.errors import CheckpointError

Path = tuple[Any, ...]


def _entries(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def nested_values(x: Any) -> Iterator[Any]:
    """Every leaf."""
    for value in x.values() if isinstance(x, dict) else x:
        if isinstance(value, (dict, list)):
            yield from nested_values(value)
        else:
            yield value


def nested_items_iter(x: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Every leaf, after the container and the key that hold it."""
    for key, value in _entries(x):
        if isinstance(value, (dict, list)):
            yield from nested_items_iter(value)
        else:
            yield x, key, value


def diff(x1: Any, x2: Any, prefix: Path = ()) -> tuple[list[Any], list[Any], list[Any]]:
    """The paths that only `x1` has, those that only `x2` has, and ``(path, type, type)`` for leaves that differ."""
    if hasattr(x1, "replica_id") and hasattr(x2, "replica_id"):  # sharded wrappers compare by their data
        return diff(x1.data, x2.data, prefix)
    if not any(isinstance(x1, kind) and isinstance(x2, kind) for kind in (dict, list, tuple)):
        return [], [], [] if _same_leaf(x1, x2) else [(prefix, type(x1), type(x2))]
    left, right = dict(_entries(x1)), dict(_entries(x2))
    found: tuple[list[Any], list[Any], list[Any]] = (
        [(*prefix, key) for key in left if key not in right],
        [(*prefix, key) for key in right if key not in left],
        [],
    )
    for key in filter(right.__contains__, left):
        for paths, more in zip(found, diff(left[key], right[key], (*prefix, key)), strict=True):
            paths += more
    return found


def _same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.shape == second.shape and bool((first.cpu() == second.cpu()).all())
    same = np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second
    return isinstance(same, bool | np.bool_) and bool(same)


def map_with_path(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A new tree with ``function(path, leaf)`` in the place of each leaf."""
    if isinstance(tree, dict):
        return {key: map_with_path(function, value, (*path, key)) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_with_path(function, value, (*path, index)) for index, value in enumerate(tree)]
    return function(path, tree)


def dict_list_map_outplace(f: Callable[[Any], Any], x: Any) -> Any:
    """A new tree with ``f(leaf)`` in the place of each leaf."""
    return map_with_path(lambda _, leaf: f(leaf), x)


def dict_list_map_inplace(f: Callable[[Any], Any], x: Any) -> Any:
    """Put ``f(leaf)`` in the place of each leaf, and return the tree."""
    if not isinstance(x, (dict, list)):
        return f(x)
    for key, value in _entries(x):
        x[key] = dict_list_map_inplace(f, value)
    return x


def extract_matching_values(
    x: Any, predicate: Callable[[Any], bool], return_lists_as_dicts: bool = False
) -> tuple[Any, Any]:
    """Split a tree into the leaves that match and the rest. A container that this empties vanishes from that side."""
    matching, rest = {}, {}
    for key, value in _entries(x):
        if isinstance(value, (dict, list)):
            inside, outside = extract_matching_values(value, predicate, return_lists_as_dicts)
            if inside:
                matching[key] = inside
            if outside or not value:
                rest[key] = outside if inside or return_lists_as_dicts else value
        elif predicate(value):
            matching[key] = value
        else:
            rest[key] = value
    if isinstance(x, list) and not return_lists_as_dicts:
        return list(matching.values()), list(rest.values())
    return matching, rest


def merge(x1: Any, x2: Any, key: Path = ()) -> Any:
    """Add the leaves of `x2` to `x1`, and return it. A leaf in both is an error."""
    both_lists = isinstance(x1, list) and isinstance(x2, list) and len(x1) == len(x2)
    if not both_lists and not (isinstance(x1, dict) and isinstance(x2, dict)):
        raise CheckpointError(f"Cannot merge a {type(x1).__name__} with a {type(x2).__name__} at {dotted(key)!r}.")
    for name, value in _entries(x2):
        x1[name] = merge(x1[name], value, (*key, name)) if both_lists or name in x1 else value
    return x1


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
