"""Megatron's own strategy objects, taken as requests for ours of the same names. None of their code runs."""

import copy
from collections.abc import Callable
from typing import Any

from shardbook.dist_checkpointing.strategies.common import TorchCommonLoadStrategy, TorchCommonSaveStrategy
from shardbook.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)
from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
from shardbook.dist_checkpointing.strategies.zarr import ZarrLoadShardedStrategy, ZarrSaveShardedStrategy
from shardbook.errors import CheckpointError


def _torch_dist_save(theirs: Any) -> TorchDistSaveShardedStrategy:
    if (hint := getattr(theirs, "separation_hint", None)) is not None:
        raise CheckpointError(
            f"separation_hint={hint!r} is not supported. Save those keys as a checkpoint of their own."
        )
    return TorchDistSaveShardedStrategy(theirs.backend, theirs.version, thread_count=theirs.thread_count)


def _wrapper(ours: type) -> Callable[[Any], Any]:
    return lambda theirs: ours(adopt_strategy(theirs.base_strategy), theirs.parallelization_group)


_EQUIVALENTS: dict[str, Callable[[Any], Any]] = {
    "TorchDistSaveShardedStrategy": _torch_dist_save,
    "TorchDistLoadShardedStrategy": lambda _: TorchDistLoadShardedStrategy(),
    "FullyParallelSaveStrategyWrapper": _wrapper(FullyParallelSaveStrategyWrapper),
    "FullyParallelLoadStrategyWrapper": _wrapper(FullyParallelLoadStrategyWrapper),
    "ZarrSaveShardedStrategy": lambda theirs: ZarrSaveShardedStrategy(theirs.backend, theirs.version),
    "ZarrLoadShardedStrategy": lambda _: ZarrLoadShardedStrategy(),
    "TensorStoreLoadShardedStrategy": lambda _: ZarrLoadShardedStrategy(),
    "TorchCommonSaveStrategy": lambda theirs: TorchCommonSaveStrategy(theirs.backend, theirs.version),
    "TorchCommonLoadStrategy": lambda _: TorchCommonLoadStrategy(),
}


def _is_megatrons(kind: type) -> bool:
    return kind.__module__.startswith("megatron.core.dist_checkpointing.")


def adopt_strategy(strategy: Any) -> Any:
    """Our equivalent, if `strategy` is Megatron's or wraps one of Megatron's. Anything else is returned as it is."""
    kind = type(strategy)
    if _is_megatrons(kind) and kind.__name__ in _EQUIVALENTS:
        return _EQUIVALENTS[kind.__name__](strategy)
    if any(map(_is_megatrons, kind.__mro__)):
        raise CheckpointError(
            f"{kind.__module__}.{kind.__qualname__} is built on Megatron's strategies, and has no equivalent here. "
            "Pass None, or derive it from a class of shardbook.dist_checkpointing.strategies."
        )
    if isinstance(strategy, (FullyParallelSaveStrategyWrapper, FullyParallelLoadStrategyWrapper)):
        base = adopt_strategy(strategy.base_strategy)
        if base is not strategy.base_strategy:
            strategy = copy.copy(strategy)
            strategy.base_strategy = base
    return strategy
