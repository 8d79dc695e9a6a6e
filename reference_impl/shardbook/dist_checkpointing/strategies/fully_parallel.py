"""Spread the work on replicated shards over all the ranks that hold them. The files stay in the same format."""

import copy
import math
from pathlib import Path
from typing import Any

import torch

from shardbook.balancing import balance
from shardbook.dist_checkpointing.context import Job
from shardbook.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from shardbook.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor, StateDict, is_main_replica
from shardbook.dist_checkpointing.reading import destination
from shardbook.dist_checkpointing.strategies.async_utils import AsyncRequest
from shardbook.dist_checkpointing.strategies.base import (
    AsyncSaveShardedStrategy,
    LoadShardedStrategy,
    SaveShardedStrategy,
)
from shardbook.errors import CheckpointError
from shardbook.launcher.devices import uses_nccl
from shardbook.team import Team

#: What makes two shards copies of one another. The size in bytes comes first.
_ShardId = tuple[Any, ...]
_EXCHANGES = ("broadcast", "gather_rounds", "gather_object")


def _shard_id(shard: ShardedTensor) -> _ShardId:
    flat = shard.flattened_range
    size = math.prod(shard.data_shape) * shard.dtype.itemsize
    return size, shard.key, tuple(shard.box), flat and (flat.start, flat.stop), str(shard.dtype)


def _tensors(sharded_state_dict: ShardedStateDict) -> list[ShardedTensor]:
    return [leaf for leaf in nested_values(sharded_state_dict) if isinstance(leaf, ShardedTensor)]


def _as_replica(shard: ShardedTensor, replica_id: int) -> ShardedTensor:
    shard = copy.copy(shard)
    shard.replica_id = replica_id
    return shard


def _holders(ids_by_rank: list[Any]) -> dict[_ShardId, list[int]]:
    holders: dict[_ShardId, list[int]] = {}
    for rank, ids in enumerate(ids_by_rank):
        for shard_id in ids:
            holders.setdefault(shard_id, []).append(rank)
    return holders


def _deal(holders: dict[_ShardId, list[int]]) -> dict[_ShardId, int]:
    return dict(zip(holders, balance([shard_id[0] for shard_id in holders], list(holders.values())), strict=True))


def _assign_writers(is_main_by_rank: list[dict[_ShardId, bool]]) -> list[set[_ShardId]]:
    """The shards that each rank writes. One whose main replica is outside this group is left to another group."""
    ours = {shard_id for is_main in is_main_by_rank for shard_id in is_main if is_main[shard_id]}
    assigned: list[set[_ShardId]] = [set() for _ in is_main_by_rank]
    for shard_id, rank in _deal(
        {each: ranks for each, ranks in _holders(is_main_by_rank).items() if each in ours}
    ).items():
        assigned[rank].add(shard_id)
    return assigned


def _assign_readers(ids_by_rank: list[list[_ShardId]]) -> list[dict[_ShardId, int]]:
    """The reader of each shard that several ranks want."""
    holders = _holders(ids_by_rank)
    return [{each: rank for each, rank in _deal(holders).items() if len(holders[each]) > 1}] * len(ids_by_rank)


def _broadcast(group: Team, buffer: torch.Tensor, tensors: list[torch.Tensor], reader: int) -> None:
    """Send bytes, since gloo and NCCL each lack some dtypes. A rank that has no use for them takes part too."""
    values = buffer.view(tensors[0].dtype).view(tensors[0].shape) if tensors else buffer
    if reader == group.rank:
        values.copy_(tensors[0].detach())
    group.broadcast(buffer, reader)
    for tensor in () if reader == group.rank else tensors:
        tensor.copy_(values)


class FullyParallelSaveStrategyWrapper(AsyncSaveShardedStrategy):
    """Chooses which copy of each replicated shard is written, so that every rank writes about as many bytes.

    Args:
        strategy: The strategy that does the writing.
        parallelization_group: The ranks to balance over, usually the data-parallel group. By default, all.
        do_cache_distribution: Accepted as in Megatron. The choice is always reused while the shards stay the same.
    """

    def __init__(
        self, strategy: SaveShardedStrategy, parallelization_group: Any = None, do_cache_distribution: bool = False
    ) -> None:
        super().__init__(strategy.backend, strategy.version)
        self.base_strategy, self.parallelization_group = strategy, parallelization_group

    @property
    def can_handle_sharded_objects(self) -> bool:
        return self.base_strategy.can_handle_sharded_objects

    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> None:
        self.base_strategy.save(self._balanced(sharded_state_dict), checkpoint_dir)

    def async_save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> AsyncRequest:
        if not isinstance(self.base_strategy, AsyncSaveShardedStrategy):
            raise CheckpointError(f"{self.base_strategy} cannot save asynchronously.")
        return self.base_strategy.async_save(self._balanced(sharded_state_dict), checkpoint_dir)

    def _balanced(self, sharded_state_dict: ShardedStateDict) -> ShardedStateDict:
        group = Team.current(self.parallelization_group)
        is_main: dict[_ShardId, bool] = {}
        with group.together():
            for shard in _tensors(sharded_state_dict):
                if shard.data is not None or is_main_replica(shard.replica_id):
                    is_main[_shard_id(shard)] = is_main.get(_shard_id(shard)) or is_main_replica(shard.replica_id)
            to_write = set(group.plan(is_main, _assign_writers))

        def choose(leaf: Any) -> Any:
            if not isinstance(leaf, ShardedTensor):
                return leaf
            writes = _shard_id(leaf) in to_write
            to_write.discard(_shard_id(leaf))  # a tied weight is there twice
            return _as_replica(leaf, 0 if writes else 1)

        return dict_list_map_outplace(choose, sharded_state_dict)


class FullyParallelLoadStrategyWrapper(LoadShardedStrategy):
    """Has one rank read each replicated shard, and send it to the others.

    Args:
        strategy: The strategy that does the reading.
        parallelization_group: The ranks that share the reading, usually the data-parallel group. By default, all.
        do_cache_distribution: Accepted as in Megatron. The choice is always reused while the shards stay the same.
        exchange_algo: Accepted as in Megatron. Shards are always broadcast.
    """

    def __init__(
        self,
        strategy: LoadShardedStrategy,
        parallelization_group: Any = None,
        do_cache_distribution: bool = False,
        exchange_algo: str = "broadcast",
    ) -> None:
        if exchange_algo not in _EXCHANGES:
            raise CheckpointError(f"exchange_algo={exchange_algo!r} is not one of {', '.join(_EXCHANGES)}.")
        self.base_strategy, self.parallelization_group = strategy, parallelization_group

    def load(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> StateDict:
        everybody = Job.of(checkpoint_dir).process_group
        sharers = everybody if self.parallelization_group is None else self.parallelization_group
        group, leaves = Team.current(sharers), list(nested_values(sharded_state_dict))
        with Team.current(everybody).together():  # nobody starts sending unless everybody has read
            with group.together():
                copies: dict[_ShardId, list[ShardedTensor]] = {}
                for shard in _tensors(sharded_state_dict):
                    copies.setdefault(_shard_id(shard), []).append(shard)
                readers = group.plan(list(copies), _assign_readers)
            others = {
                id(shard) for each, rank in readers.items() if rank != group.rank for shard in copies.get(each, ())
            }
            mine = {id(leaf): leaf for leaf in leaves if id(leaf) not in others}
            mine = {
                name: _as_replica(leaf, 0) if isinstance(leaf, ShardedTensor) else leaf for name, leaf in mine.items()
            }
            loaded = self.base_strategy.load(mine, checkpoint_dir)
            loaded |= {id(leaf): destination(leaf) for leaf in leaves if id(leaf) in others}
        device = self._exchange_device(sharers, list(loaded.values()))
        for shard_id, reader in readers.items():
            tensors = [loaded[id(shard)] for shard in copies.get(shard_id, ())]
            if shard_id[0]:
                _broadcast(group, torch.empty(shard_id[0], dtype=torch.uint8, device=device), tensors, reader)
        return dict_list_map_outplace(lambda leaf: loaded[id(leaf)], sharded_state_dict)

    def _exchange_device(self, sharers: Any, loaded: list[Any]) -> torch.device:
        """The GPU that this rank loads onto, if every rank has one and NCCL joins them. Otherwise the CPU."""
        gpus = [each.device for each in loaded if isinstance(each, torch.Tensor) and each.is_cuda]
        over_nccl = Team.current(sharers).agree(bool(gpus) and uses_nccl(sharers), all)
        return gpus[0] if over_nccl else torch.device("cpu")

    @property
    def can_handle_sharded_objects(self) -> bool:
        return self.base_strategy.can_handle_sharded_objects

    def load_tensors_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        return self.base_strategy.load_tensors_metadata(checkpoint_dir)

    def load_sharded_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        return self.base_strategy.load_sharded_metadata(checkpoint_dir)

    def check_backend_compatibility(self, loaded_backend: str) -> None:
        self.base_strategy.check_backend_compatibility(loaded_backend)

    def check_version_compatibility(self, loaded_version: int) -> None:
        self.base_strategy.check_version_compatibility(loaded_version)
