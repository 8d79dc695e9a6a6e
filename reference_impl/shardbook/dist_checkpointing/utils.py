"""Rename the checkpoint keys in a sharded state dict, leaving its own keys alone."""

from shardbook.dist_checkpointing.dict_utils import nested_values
from shardbook.dist_checkpointing.mapping import ShardedBase, ShardedStateDict
from shardbook.errors import CheckpointError


def _wrappers(sharded_state_dict: ShardedStateDict) -> list[ShardedBase]:
    return list(
        {id(leaf): leaf for leaf in nested_values(sharded_state_dict) if isinstance(leaf, ShardedBase)}.values()
    )


def apply_prefix_mapping(sharded_state_dict: ShardedStateDict, prefix_map: dict[str, str]) -> None:
    """In each checkpoint key, replace the first prefix of `prefix_map` that matches. In place."""
    for wrapper in _wrappers(sharded_state_dict):
        old = next((prefix for prefix in prefix_map if wrapper.key.startswith(prefix)), None)
        if old is not None:
            wrapper.key = prefix_map[old] + wrapper.key.removeprefix(old)


def add_prefix_for_sharding(sharded_state_dict: ShardedStateDict, prefix: str) -> None:
    """Put `prefix` before each checkpoint key. In place."""
    apply_prefix_mapping(sharded_state_dict, {"": prefix})


def replace_prefix_for_sharding(sharded_state_dict: ShardedStateDict, old_prefix: str, new_prefix: str) -> None:
    """Replace a prefix that every checkpoint key must have. In place."""
    for wrapper in _wrappers(sharded_state_dict):
        if not wrapper.key.startswith(old_prefix):
            raise CheckpointError(f"Expected the key {wrapper.key!r} to start with {old_prefix!r}.")
    apply_prefix_mapping(sharded_state_dict, {old_prefix: new_prefix})
