"""Pick the wrappers out of a sharded state dict, and rename their checkpoint keys."""

from shardbook.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from shardbook.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
    StateDict,
    is_wrapper,
)
from shardbook.errors import CheckpointError

_Halves = tuple[ShardedStateDict, StateDict]


def _extract(sharded_state_dict: ShardedStateDict, *kinds: type) -> _Halves:
    return extract_matching_values(sharded_state_dict, lambda leaf: is_wrapper(leaf, *kinds))


def extract_sharded_tensors(sharded_state_dict: ShardedStateDict) -> _Halves:
    """The sharded tensors, and all the rest."""
    return _extract(sharded_state_dict, ShardedTensor)


def extract_sharded_tensors_and_factories(sharded_state_dict: ShardedStateDict) -> _Halves:
    """The sharded tensors and their factories, and all the rest."""
    return _extract(sharded_state_dict, ShardedTensor, ShardedTensorFactory)


def extract_sharded_tensors_or_nonpersistent(sharded_state_dict: ShardedStateDict) -> _Halves:
    """The sharded tensors, their factories and the local objects, and all the rest."""
    return _extract(sharded_state_dict, ShardedTensor, ShardedTensorFactory, LocalNonpersistentObject)


def extract_sharded_base(sharded_state_dict: ShardedStateDict) -> _Halves:
    """The sharded tensors, factories and objects, and all the rest."""
    return _extract(sharded_state_dict, ShardedBase)


def extract_nonpersistent(sharded_state_dict: ShardedStateDict) -> _Halves:
    """The local objects, and all the rest."""
    return _extract(sharded_state_dict, LocalNonpersistentObject)


def _wrappers(sharded_state_dict: ShardedStateDict) -> list[ShardedBase]:
    return list(
        {id(leaf): leaf for leaf in nested_values(sharded_state_dict) if is_wrapper(leaf, ShardedBase)}.values()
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
