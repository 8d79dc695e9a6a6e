"""Real Megatron loads an average of checkpoints that were saved at mixed layouts and backends."""

import torch
import torch.distributed as dist

import shardbook
from corpus import same_bits
from real_megatron import megatron
from shardbook import dist_checkpointing

VALUES = torch.randn(20, 12, 24, generator=torch.Generator().manual_seed(0)).bfloat16()


def save(folder, steps):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in steps:
        axis, backend = step % 2, ("torch_dist", "zarr")[step % 3 == 0]
        part = VALUES[step].chunk(ranks, axis)[rank]
        shard = dist_checkpointing.ShardedTensor.from_rank_offsets("w", part, (axis, rank, ranks))
        dist_checkpointing.save({"w": shard, "iteration": step}, folder / f"iter_{step:07d}", (backend, 1))


def test_megatron_loads_the_average_of_twenty(tmp_path):
    shardbook.launch(save, 2, tmp_path, range(10))
    shardbook.launch(save, 3, tmp_path, range(10, 20))
    shardbook.average(sorted(tmp_path.iterdir()), tmp_path / "mean")
    tensors, common, _ = megatron().load(tmp_path / "mean")
    assert same_bits(tensors["w"], VALUES.double().mean(0).bfloat16())
    assert common["iteration"] == 19
