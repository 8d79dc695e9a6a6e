"""Take a sharded state dict apart for the strategies, and put a loaded one back together."""

from typing import Any

import torch

from shardbook.dist_checkpointing.adoption import adopt, require_no_shard
from shardbook.dist_checkpointing.dict_utils import Path, dotted, extract_matching_values, map_with_path, nested_values
from shardbook.dist_checkpointing.dtensor import dtensor_factory, first_holders, is_dtensor
from shardbook.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
    StateDict,
    is_main_replica,
    wrapper_class,
)
from shardbook.errors import CheckpointError
from shardbook.team import Team
from shardbook.tensors import fill_opaque, has_own_storage, is_opaque

_ABSENT = object()


class Parts:
    """A sharded state dict, sorted into shards and common state. Creating one is collective, and changes nothing."""

    def __init__(self, sharded_state_dict: ShardedStateDict, team: Team) -> None:
        if not isinstance(sharded_state_dict, dict):
            raise CheckpointError(f"Expected a sharded state dict, found a {type(sharded_state_dict).__name__}.")
        self._merges: dict[Path, ShardedTensorFactory] = {}
        self._dtensor_shards: list[ShardedTensor] = []
        #: The sharded tensors and objects, by their paths in the tree.
        self.shards: dict[Path, Any] = {}
        self._filled: set[int] = set()
        #: After `assemble`, the factories whose tensor subclasses could not be given their values.
        self.unfilled: list[str] = []
        self._original = sharded_state_dict
        self._tree = map_with_path(self._build, sharded_state_dict)
        claims = [(shard.key, shard.box) for shard in self._dtensor_shards]
        for shard, first in zip(self._dtensor_shards, team.plan(claims, first_holders), strict=True):
            shard.replica_id = 0 if first else 1

    def _build(self, path: Path, leaf: Any) -> Any:
        """Turn a leaf into our own wrappers, running its factory if it is one, and enter them in `shards`."""
        if type(leaf) is not ShardedTensor:  # a shortcut for most leaves, since training waits for this
            leaf = adopt(leaf, path)
        if not isinstance(leaf, (ShardedTensor, ShardedObject, ShardedTensorFactory)):
            if isinstance(leaf, LocalNonpersistentObject):
                return leaf
            if not is_dtensor(leaf):
                require_no_shard(leaf, path)
                return leaf
            dtensor = leaf
            leaf, shard = dtensor_factory(dotted(path), dtensor)
            if shard is not None and is_opaque(shard.data):
                with torch.no_grad():  # which gives the very tensor: a detached one may not share its storage
                    shard.data = dtensor.to_local()
            if shard is not None and is_main_replica(shard.replica_id):
                self._dtensor_shards.append(shard)
        if isinstance(leaf, ShardedTensorFactory):
            self._merges[path] = leaf
            built = leaf.build()
            if wrapper_class(built) is ShardedTensorFactory:
                raise CheckpointError(f"The factory {leaf.key!r} must build shards, not another factory.")
            if any(isinstance(each, torch.Tensor) and not is_dtensor(each) for each in nested_values([built])):
                raise CheckpointError(f"The factory {leaf.key!r} must build shards, not bare tensors.")
            return map_with_path(self._build, built, path)
        if is_dtensor(leaf.data):
            raise CheckpointError(f"{leaf.key!r} wraps a DTensor. Put the DTensor itself in the state dict.")
        leaf.validate_metadata_integrity()
        self.shards[path] = leaf
        return leaf

    def common(self) -> StateDict:
        """Everything that is neither sharded nor local."""
        tree = self._original
        for path, built in leaves_at(self._tree, self._merges).items():
            if not all(map(_is_wrapped, nested_values([built]))):  # a factory may build plain values too
                tree = _with_entry(tree, path, built)
        return extract_matching_values(tree, _is_wrapped)[1]

    def assemble(self, common: StateDict, loaded: dict[Path, Any]) -> StateDict:
        """The loaded state dict: `common`, with `loaded` shards and local objects in the places asked for."""
        result = self._assemble(self._tree, common, loaded, ())
        return {} if result is _ABSENT else result

    def _assemble(self, wanted: Any, common: Any, loaded: dict[Path, Any], path: Path) -> Any:
        """Walk the request and the stored common state together. `_ABSENT` marks a place that neither fills."""
        if isinstance(wanted, ShardedBase):
            value = loaded.get(path, _ABSENT)
            if isinstance(wanted, ShardedTensor):
                value = self._fill_if_opaque(wanted, value)
        elif isinstance(wanted, LocalNonpersistentObject):
            value = wanted.unwrap()
        elif isinstance(wanted, dict):
            value = dict(common) if isinstance(common, dict) else {}
            for key, inner in wanted.items():
                if (item := self._assemble(inner, value.get(key, _ABSENT), loaded, (*path, key))) is not _ABSENT:
                    value[key] = item
            if not value or not any(map(_is_wrapped, nested_values(wanted))):
                value = value if path in self._merges and not wanted else common
        elif isinstance(wanted, list) and (path in self._merges or any(map(_is_wrapped, nested_values(wanted)))):
            pairs = enumerate(zip(wanted, _line_up(wanted, common, path), strict=True))
            items = [self._assemble(inner, stored, loaded, (*path, index)) for index, (inner, stored) in pairs]
            value = [item for item in items if item is not _ABSENT] or (_ABSENT if wanted else [])
        else:
            value = common
        if path in self._merges and value is not _ABSENT:
            factory = self._merges[path]
            value = self._fill_if_opaque(factory, factory.merge_fn(value))
            missed = [
                each for each in nested_values([factory.data]) if is_opaque(each) and id(each) not in self._filled
            ]
            if missed and not is_dtensor(value):
                self.unfilled.append(factory.key)
        return value

    def _fill_if_opaque(self, wanted: ShardedTensor | ShardedTensorFactory, loaded: Any) -> Any:
        """Copy loaded values into a subclass such as an FP8 parameter, which a strategy cannot fill in place."""
        data: Any = wanted.data
        if not is_opaque(data) or not isinstance(loaded, torch.Tensor) or loaded.shape != data.shape:
            return loaded
        self._filled.add(id(data))
        if data.is_meta or loaded is data or is_dtensor(loaded):
            return loaded
        fill_opaque(data, loaded, repr(wanted.key))
        if has_own_storage(data):
            return loaded
        return data.detach() if data.requires_grad else data


def _with_entry(tree: Any, path: Path, value: Any) -> Any:
    """`tree` with `value` at `path`. Only the containers on the way are copied."""
    if not path:
        return value
    changed: Any = dict(tree) if isinstance(tree, dict) else list(tree)
    changed[path[0]] = _with_entry(tree[path[0]], path[1:], value)
    return changed


def _is_wrapped(leaf: Any) -> bool:
    return type(leaf) is ShardedTensor or wrapper_class(leaf) is not None or is_dtensor(leaf)


def _line_up(wanted: list[Any], common: Any, path: Path) -> list[Any]:
    """Match a list's items with the stored common list, from which the items that were only shards are missing."""
    if not isinstance(common, list):
        return [_ABSENT] * len(wanted)
    if len(common) == len(wanted):
        return common
    has_common = [bool(extract_matching_values([item], _is_wrapped)[1]) for item in wanted]
    if sum(has_common) != len(common):
        raise CheckpointError(
            f"The list {dotted(path)!r} was saved with {len(common)} unsharded items, "
            f"but the one asked for has {sum(has_common)}. Give it the structure that it had when saved."
        )
    stored = iter(common)
    return [next(stored) if has else _ABSENT for has in has_common]


def nest(leaves: dict[Path, Any]) -> ShardedStateDict:
    """Leaves by path as a tree, in which lists have become dicts by index."""
    tree: ShardedStateDict = {}
    for path, leaf in leaves.items():
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf
    return tree


def leaves_at(tree: Any, paths: dict[Path, Any]) -> dict[Path, Any]:
    """What a strategy's result holds at each of `paths`."""
    found = {}
    for path in paths:
        branch = tree
        try:
            for key in path:
                branch = branch[key]
        except (LookupError, TypeError):
            raise CheckpointError(f"The load strategy returned nothing for {dotted(path)!r}.") from None
        found[path] = branch
    return found
