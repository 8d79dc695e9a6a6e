"""Common state as one ``torch.save`` file, and sharded objects as one file each."""

from pathlib import Path

from shardbook.dist_checkpointing.context import Job
from shardbook.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from shardbook.dist_checkpointing.mapping import ShardedObject, ShardedStateDict, StateDict, is_main_replica
from shardbook.dist_checkpointing.reading import read_object
from shardbook.dist_checkpointing.strategies.base import LoadCommonStrategy, SaveCommonStrategy
from shardbook.formats.distributed.folder import COMMON, as_common_state
from shardbook.formats.distributed.torch_dist import TorchDistShards, index_names
from shardbook.formats.distributed.zarr import object_files
from shardbook.formats.torchfile.loading import torch_load
from shardbook.formats.torchfile.saving import torch_save
from shardbook.team import Team


class TorchCommonSaveStrategy(SaveCommonStrategy):
    """Writes rank 0's common state to ``common.pt``."""

    can_handle_sharded_objects = True

    def __init__(self, backend: str = "torch", version: int = 1) -> None:
        super().__init__(backend, version)

    def save_common(self, common_state_dict: StateDict, checkpoint_dir: Path) -> None:
        if Team.current().leads:
            _save(common_state_dict, checkpoint_dir, COMMON)

    def save_sharded_objects(self, sharded_objects_state_dict: ShardedStateDict, checkpoint_dir: Path) -> None:
        for shard in nested_values(sharded_objects_state_dict):
            if is_main_replica(shard.replica_id):
                _save(shard.data, checkpoint_dir, f"{shard.unique_key}.pt")


def _save(value: object, checkpoint_dir: Path, name: str) -> None:
    with Job.of(checkpoint_dir).output.create(name) as sink:
        torch_save(value, sink)


class TorchCommonLoadStrategy(LoadCommonStrategy):
    """Reads ``common.pt``, or the object that took its place in Megatron 0.19, and runs no code from either."""

    can_handle_sharded_objects = True

    def load_common(self, checkpoint_dir: Path) -> StateDict:
        job = Job.of(checkpoint_dir)
        if not (job.location / COMMON).exists() and index_names(job.location):
            return job.shards(TorchDistShards).common()[0]
        file = (job.location / COMMON).file()
        return as_common_state(torch_load(file, verify=job.verify), file)

    def load_sharded_objects(self, sharded_objects_state_dict: ShardedStateDict, checkpoint_dir: Path) -> StateDict:
        stored = object_files(Job.of(checkpoint_dir).location)
        return dict_list_map_outplace(lambda wanted: read_object(wanted, stored), sharded_objects_state_dict)

    def load_sharded_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        names = object_files(Job.of(checkpoint_dir).location)
        return {name: ShardedObject.empty_from_unique_key(name) for name in names}
