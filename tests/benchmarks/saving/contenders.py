"""Each library's way to save and load a rank's shards. Every save ends with its data synced, and loads fill in place.

A contender wraps the shards when it is made, which is not timed.
"""

import os

import torch
import torch.distributed as dist


class Shardbook:
    def __init__(self, shards, **options):
        from shardbook import dist_checkpointing
        from shardbook.dist_checkpointing.strategies import async_utils
        from shardbook.dist_checkpointing.strategies import torch as strategies

        self.api, self.state = dist_checkpointing, _megatron_state(dist_checkpointing, shards)
        self.saver = strategies.TorchDistSaveShardedStrategy(**options)
        self.loader = strategies.TorchDistLoadShardedStrategy(**options)
        self.queue = async_utils.AsyncCallsQueue()

    def save(self, folder):
        self.api.save(self.state, folder, self.saver)

    def load(self, folder):
        self.api.load(self.state, folder, self.loader)

    def start_save(self, folder):
        self.queue.schedule_async_request(self.api.save(self.state, folder, self.saver, async_sharded_save=True))
        return self.queue.close


class ShardbookUnchecked(Shardbook):
    start_save = None

    def load(self, folder):
        self.api.load(self.state, folder, self.loader, verify_integrity=False)


class Megatron:
    start_save = None  # it stages by copying off the GPU, so with CPU tensors it takes no snapshot to compare with

    def __init__(self, shards):
        from megatron.core import dist_checkpointing

        self.api, self.shards = dist_checkpointing, shards
        self.state = _megatron_state(dist_checkpointing, shards)

    def save(self, folder):
        self.api.save(self.state, folder)

    def load(self, folder):
        loaded = self.api.load(self.state, folder)
        for key, data, _ in self.shards:
            if loaded[key].data_ptr() != data.data_ptr():
                raise AssertionError(f"{key} was not loaded in place")


def _megatron_state(api, shards):
    place = dist.get_rank(), dist.get_world_size()
    return {key: api.ShardedTensor.from_rank_offsets(key, data, (axis, *place)) for key, data, axis in shards}


class DCP:
    def __init__(self, shards):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        self.dcp = dcp
        self.state = {key: DTensor.from_local(data, mesh, [Shard(axis)]) for key, data, axis in shards}

    def save(self, folder):
        self.dcp.save(self.state, checkpoint_id=folder)

    def load(self, folder):
        self.dcp.load(self.state, checkpoint_id=folder)

    def start_save(self, folder):
        return self.dcp.async_save(self.state, checkpoint_id=folder, process_group=self.background).result

    @property
    def background(self):
        """The benchmark's barriers must not share a group with a save that is still running."""
        if not hasattr(self, "_background"):
            self._background = dist.new_group(backend="gloo")
        return self._background


class TunedDCP(DCP):
    """Cached plans, no CRCs in torch.save, and staging buffers that are kept from one save to the next."""

    def __init__(self, shards):
        super().__init__(shards)
        torch.serialization.set_crc32_options(False)
        self.planner = self.dcp.DefaultSavePlanner(enable_plan_caching=True)
        options = self.dcp.staging.StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        self.stager = self.dcp.staging.DefaultStager(options)

    def save(self, folder):
        self.dcp.save(self.state, storage_writer=self.dcp.FileSystemWriter(folder), planner=self.planner)

    def start_save(self, folder):
        options = {"planner": self.planner, "async_stager": self.stager, "process_group": self.background}
        return self.dcp.async_save(self.state, storage_writer=self.dcp.FileSystemWriter(folder), **options).result


class Safetensors:
    """One file for each rank, with no checksums and no record of the layout."""

    start_save = None

    def __init__(self, shards):
        import safetensors.torch

        self.library, self.shards = safetensors, shards

    def save(self, folder):
        path = f"{folder}/{dist.get_rank()}"
        self.library.torch.save_file({key: data for key, data, _ in self.shards}, path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def load(self, folder):
        rank, world_size = dist.get_rank(), dist.get_world_size()
        files = [self.library.safe_open(f"{folder}/{each}", "pt") for each in range(world_size)]
        for key, data, axis in self.shards:
            if axis == 0:
                data.copy_(files[rank].get_tensor(key))
            else:
                for file, rows in zip(files, data.chunk(world_size), strict=True):
                    rows.copy_(file.get_tensor(key).chunk(world_size, axis)[rank])


class Raw:
    """The limit: one write or read for each tensor, and one copy for a snapshot. It cannot reshard."""

    def __init__(self, shards):
        self.tensors, self.copies = [shard.data for shard in shards], None
        self.buffers = [tensor.view(torch.uint8).numpy() for tensor in self.tensors]

    def save(self, folder):
        with open(f"{folder}/{dist.get_rank()}", "wb") as file:
            file.writelines(self.buffers)
            file.flush()
            os.fsync(file.fileno())

    def load(self, folder):
        with open(f"{folder}/{dist.get_rank()}", "rb") as file:
            for buffer in self.buffers:
                file.readinto(buffer)

    def start_save(self, folder):
        self.copies = self.copies or [torch.empty_like(tensor) for tensor in self.tensors]
        for copy, tensor in zip(self.copies, self.tensors, strict=True):
            copy.copy_(tensor)
        return lambda: self.save(folder)


CONTENDERS = {
    "Shardbook": Shardbook,
    "Shardbook, CRCs off": ShardbookUnchecked,
    "DCP": DCP,
    "DCP, tuned": TunedDCP,
    "Megatron": Megatron,
    "safetensors": Safetensors,
    "raw": Raw,
}
