"""The strategies that a ``(backend, version)`` pair picks until the program registers others."""

from shardbook.dist_checkpointing.strategies.base import StrategyAction
from shardbook.dist_checkpointing.strategies.common import TorchCommonLoadStrategy, TorchCommonSaveStrategy
from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
from shardbook.dist_checkpointing.strategies.zarr import ZarrLoadShardedStrategy, ZarrSaveShardedStrategy

DEFAULTS = {
    (StrategyAction.SAVE_SHARDED, "torch_dist", 1): TorchDistSaveShardedStrategy(),
    (StrategyAction.LOAD_SHARDED, "torch_dist", 1): TorchDistLoadShardedStrategy(),
    (StrategyAction.SAVE_SHARDED, "zarr", 1): ZarrSaveShardedStrategy(),
    (StrategyAction.LOAD_SHARDED, "zarr", 1): ZarrLoadShardedStrategy(),
    (StrategyAction.SAVE_COMMON, "torch", 1): TorchCommonSaveStrategy(),
    (StrategyAction.LOAD_COMMON, "torch", 1): TorchCommonLoadStrategy(),
}
