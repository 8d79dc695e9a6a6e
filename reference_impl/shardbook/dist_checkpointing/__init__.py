"""Save a model's shards from many ranks, and load them on any others.

The names and arguments are those of ``megatron.core.dist_checkpointing``, and its own wrappers and strategies are
accepted too, so a script moves between the two by changing its import.
"""

from shardbook.dist_checkpointing.core import CheckpointingException, check_is_distributed_checkpoint
from shardbook.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    LocalNonpersitentObject,  # noqa: F401 (Megatron 0.8's spelling)
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from shardbook.dist_checkpointing.serialization import (
    load,
    load_common_state_dict,
    load_content_metadata,
    load_plain_tensors,
    load_tensors_metadata,
    save,
)

__all__ = [
    "CheckpointingException",
    "LocalNonpersistentObject",
    "ShardedObject",
    "ShardedTensor",
    "ShardedTensorFactory",
    "check_is_distributed_checkpoint",
    "load",
    "load_common_state_dict",
    "load_content_metadata",
    "load_plain_tensors",
    "load_tensors_metadata",
    "save",
]
