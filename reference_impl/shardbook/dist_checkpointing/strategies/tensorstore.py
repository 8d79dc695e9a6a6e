"""Megatron's other name for a zarr reader."""

from shardbook.dist_checkpointing.strategies.zarr import ZarrLoadShardedStrategy


class TensorStoreLoadShardedStrategy(ZarrLoadShardedStrategy):
    """The zarr reader. It needs no TensorStore, and always loads straight into each shard's own device."""

    def __init__(self, load_directly_on_device: bool = False) -> None:
        super().__init__()
