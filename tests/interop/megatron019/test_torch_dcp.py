"""torch.distributed.checkpoint, with no Megatron, loads our checkpoints at another world size, and we load its."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardbook
from corpus import same_bits
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor

WHOLE = {
    "rows": torch.arange(60.0).reshape(12, 5),
    "bf16": torch.arange(84.0).reshape(12, 7).bfloat16(),
    "cube": torch.arange(72).reshape(12, 2, 3),
}


def our_rows(fill):
    rank, world = dist.get_rank(), dist.get_world_size()
    return {
        key: ShardedTensor.from_rank_offsets(key, fill(whole.chunk(world)[rank]), (0, rank, world))
        for key, whole in WHOLE.items()
    }


def their_columns(fill):
    """Split along the last axis, unevenly."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {key: distribute_tensor(fill(whole), mesh, [Shard(whole.ndim - 1)]) for key, whole in WHOLE.items()}


def test_dcp_loads_ours(tmp_path):
    def load():
        state = their_columns(torch.zeros_like)
        dcp.load(state, checkpoint_id=tmp_path / "ckpt")
        return {key: value.to_local() for key, value in state.items()}

    shardbook.launch(lambda: dist_checkpointing.save(our_rows(torch.clone), tmp_path / "ckpt"), 4)
    loaded = shardbook.launch(load, 3)
    for key, whole in WHOLE.items():
        assert same_bits(torch.cat([each[key] for each in loaded], -1), whole)


def test_we_load_dcp(tmp_path):
    shardbook.launch(lambda: dcp.save(their_columns(torch.clone), checkpoint_id=tmp_path / "ckpt"), 4)
    loaded = shardbook.launch(lambda: dist_checkpointing.load(our_rows(torch.zeros_like), tmp_path / "ckpt"), 3)
    for key, whole in WHOLE.items():
        assert same_bits(torch.cat([each[key] for each in loaded]), whole)
