"""The torch_dist backend: PyTorch's distributed checkpoint format, as Megatron writes it."""

from shardbook.dist_checkpointing.strategies.built_in import BuiltInLoadStrategy, BuiltInSaveStrategy
from shardbook.formats.distributed import torch_dist


class TorchDistSaveShardedStrategy(BuiltInSaveStrategy):
    """Writes each rank's shards one after another into its own files, and an index of them all.

    Args:
        backend: ``"torch_dist"``.
        version: 1.
        keep_only_main_replica: Accepted as in Megatron. Only main replicas are ever written.
        thread_count: How many files a rank writes at once. Small tensors always go to one.
        cached_metadata: Accepted as in Megatron. The plan of an unchanged structure is always reused.
        cpu_shm_mode: Accepted as in Megatron. The writers are threads, so they need no shared memory.
        block_size: How many bytes to hash and write at a time. The default, 512 KiB, stays in the CPU's cache.
    """

    _backend = "torch_dist"
    _write = staticmethod(torch_dist.write_shards)
    can_handle_sharded_objects = True

    def __init__(
        self,
        backend: str = "torch_dist",
        version: int = 1,
        keep_only_main_replica: bool = True,
        thread_count: int = 2,
        cached_metadata: bool = False,
        *,
        cpu_shm_mode: bool = False,
        block_size: int | None = None,
    ) -> None:
        super().__init__(backend, version, thread_count, block_size)


class TorchDistLoadShardedStrategy(BuiltInLoadStrategy):
    """Reads the byte ranges that a rank's shards overlap, from Megatron's checkpoints and plain PyTorch's.

    Args:
        thread_count: How many chunks a rank reads at once. Small and CUDA tensors are read one at a time.
        block_size: How many bytes to read and hash at a time. The default on a disk is 512 KiB.
        cache_metadata: Accepted as in Megatron. Each load reads the index once.
        stream_ckpt_dequant: Accepted as in Megatron. Quantized tensors are always loaded through host memory.
    """

    _backend = "torch_dist"
    _reader = torch_dist.TorchDistShards
    can_handle_sharded_objects = True

    def __init__(
        self,
        *,
        thread_count: int = 2,
        block_size: int | None = None,
        cache_metadata: bool = False,
        stream_ckpt_dequant: bool = True,
    ) -> None:
        super().__init__(thread_count=thread_count, block_size=block_size)
