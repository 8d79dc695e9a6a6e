"""How shards and common state get to and from the disk, under Megatron Core's module paths and names."""

from shardbook.dist_checkpointing.strategies import common, torch, zarr
from shardbook.dist_checkpointing.strategies.base import StrategyAction, register_default_strategy

register_default_strategy(StrategyAction.SAVE_SHARDED, "torch_dist", 1, torch.TorchDistSaveShardedStrategy())
register_default_strategy(StrategyAction.LOAD_SHARDED, "torch_dist", 1, torch.TorchDistLoadShardedStrategy())
register_default_strategy(StrategyAction.SAVE_SHARDED, "zarr", 1, zarr.ZarrSaveShardedStrategy())
register_default_strategy(StrategyAction.LOAD_SHARDED, "zarr", 1, zarr.ZarrLoadShardedStrategy())
register_default_strategy(StrategyAction.SAVE_COMMON, "torch", 1, common.TorchCommonSaveStrategy())
register_default_strategy(StrategyAction.LOAD_COMMON, "torch", 1, common.TorchCommonLoadStrategy())
