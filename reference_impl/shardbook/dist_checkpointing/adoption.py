"""Take Megatron's own wrappers for ours, without importing Megatron, and refuse whatever only resembles one."""

import dataclasses
import functools
from typing import Any

from shardbook.dist_checkpointing.contents import SCALARS, contents
from shardbook.dist_checkpointing.dict_utils import Path, dotted
from shardbook.dist_checkpointing.dtensor import is_dtensor
from shardbook.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedTensorFactory,
    wrapper_class,
)
from shardbook.errors import CheckpointError, some

#: An object that has all the attributes of one of these sets describes a part of something larger.
_SIGNS_OF_A_SHARD = (
    {"key", "data", "replica_id"},
    {"data", "global_shape", "global_offset"},
    {"build_fn", "merge_fn"},
)
#: So does one whose class has one of these methods: PyTorch's older ShardedTensor, and whatever else its DCP takes.
_METHODS_OF_A_SHARD = ("local_shards", "__create_write_items__")
_ATTRIBUTES = frozenset().union(*_SIGNS_OF_A_SHARD)


def adopt(leaf: Any, path: Path) -> Any:
    """Our wrapper around the same data, if `leaf` is Megatron's. Anything else is returned as it is."""
    ours = wrapper_class(leaf)
    if ours is None or isinstance(leaf, ours):
        return leaf
    if ours is LocalNonpersistentObject:
        if not hasattr(leaf, "unwrap"):
            raise _not_understood(leaf, path, "it has no unwrap()")
        return LocalNonpersistentObject(leaf.unwrap())
    theirs: type = type(leaf)
    known, found = _field_names(ours), _field_names(theirs)
    if found != known:
        problem = f"it lacks {some(sorted(known - found))}" if known - found else None
        raise _not_understood(leaf, path, problem or f"it also has {some(sorted(found - known))}")
    adopted = ours(**{name: getattr(leaf, name) for name in known})
    if isinstance(adopted, ShardedTensorFactory) and hasattr(leaf, "build"):
        adopted.build_fn = lambda *_: leaf.build()  # which a subclass may have changed
    if isinstance(adopted, ShardedObject) and getattr(leaf, "unique_key", adopted.unique_key) != adopted.unique_key:
        raise _not_understood(leaf, path, f"it names itself {leaf.unique_key!r}")
    return adopted


@functools.cache
def _field_names(kind: type) -> frozenset[str]:
    return (
        frozenset(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else frozenset()
    )


def require_no_shard(leaf: Any, path: Path) -> None:
    """Refuse a leaf of the common state that is, or holds, a shard: only rank 0's would be saved, and none loaded."""
    if type(leaf) in SCALARS:
        return
    for inner_path, value, _ in contents(leaf, path):
        if type(value) not in SCALARS and _looks_like_a_shard(value):
            if value is leaf:
                raise _not_understood(leaf, path, "its class is unknown")
            raise CheckpointError(
                f"{dotted(path)!r} is a {type(leaf).__name__} of shards: it has a {type(value).__name__} at "
                f"{dotted(inner_path)!r}. Only dicts and lists may hold them."
            )


def _looks_like_a_shard(value: object) -> bool:
    if wrapper_class(value) or is_dtensor(value):
        return True
    of_instance = () if isinstance(value, type) else getattr(value, "__dict__", ())
    kind: type = type(value)
    present = _class_attributes(kind) | _ATTRIBUTES.intersection(of_instance)
    return any(signs <= present for signs in _SIGNS_OF_A_SHARD)


@functools.cache
def _class_attributes(kind: type) -> frozenset[str]:
    """The telling attributes that a class has. A class that is known to be a shard counts as having them all."""
    has_method = any(callable(getattr(kind, name, None)) for name in _METHODS_OF_A_SHARD)
    if has_method or any(base.__name__ == ShardedBase.__name__ for base in kind.__mro__):
        return _ATTRIBUTES
    return _ATTRIBUTES.intersection(name for base in kind.__mro__ for name in vars(base))


def _not_understood(leaf: Any, path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{dotted(path)!r} is a {type(leaf).__module__}.{type(leaf).__qualname__}, which looks like a shard, but "
        f"{reason}. Describe it with a ShardedTensor, a ShardedObject or a ShardedTensorFactory."
    )
