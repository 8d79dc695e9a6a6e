"""One rank of a two-node job: ``job.py FOLDER`` saves rows with Shardbook and with PyTorch, and loads columns back."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from shardbook import CheckpointError, dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor

dist.init_process_group("gloo")
folder, rank, whole = sys.argv[1], dist.get_rank(), torch.arange(48.0).view(6, 8)
rows = whole.chunk(2)[rank]

dcp.save({"w": DTensor.from_local(rows, init_device_mesh("cpu", (2,)), [Shard(0)])}, checkpoint_id=f"{folder}/pytorch")
try:
    dist_checkpointing.save({"w": ShardedTensor.from_rank_offsets("w", rows, (0, rank, 2))}, f"{folder}/ours")
    columns = ShardedTensor.from_rank_offsets("w", torch.zeros(6, 4), (1, rank, 2))
    print(dist_checkpointing.load({"w": columns}, f"{folder}/ours")["w"].tolist())
except CheckpointError as error:
    print(error)
dist.destroy_process_group()
