"""The zarr backend, which Megatron had until 0.15."""

from shardbook.dist_checkpointing.strategies.built_in import BuiltInLoadStrategy, BuiltInSaveStrategy
from shardbook.formats.distributed import zarr
from shardbook.formats.distributed.folder import Piece
from shardbook.formats.writing import WriteOptions
from shardbook.storage.output import Output


class ZarrSaveShardedStrategy(BuiltInSaveStrategy):
    """Writes a folder for each tensor and a file for each shard. Shards must be equal, and fp8 is refused."""

    _backend = "zarr"

    def __init__(self, backend: str = "zarr", version: int = 1) -> None:
        super().__init__(backend, version)

    def _write(self, pieces: list[Piece], objects: dict[str, bytes], output: Output, options: WriteOptions) -> None:
        zarr.write_shards(pieces, output, options)


class ZarrLoadShardedStrategy(BuiltInLoadStrategy):
    """Reads the chunk files that a rank's shards overlap. A missing one is an error, never zeros."""

    _backend = "zarr"
    _reader = zarr.ZarrShards
