"""
Reshard a matrix across layouts
===============================

Four ranks save a 6 x 8 matrix as a 2 x 2 grid. Three other jobs load it: by rows, by columns, and in uneven bands.
Nothing is converted in between. Each rank says which box it wants, and reads where that overlaps the stored chunks.

The guide explains the calls in :doc:`/guide/sharding`.
"""

import tempfile

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist

import shardbook
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.drawing import Layout, draw

MATRIX = torch.arange(48.0).reshape(6, 8)
folder = tempfile.TemporaryDirectory()
path = f"{folder.name}/matrix"

# %%
# Save a grid
# -----------
# Each ``(axis, index, count)`` says that an axis is cut into ``count`` equal parts, of which this rank has one.


def save():
    row, column = divmod(dist.get_rank(), 2)
    block = MATRIX.chunk(2, dim=0)[row].chunk(2, dim=1)[column].to(shardbook.device())
    shard = ShardedTensor.from_rank_offsets("matrix", block, (0, row, 2), (1, column, 2))
    dist_checkpointing.save({"matrix": shard}, path)


shardbook.launch(save, 4)
chunks = shardbook.open(path).tensors["matrix"].boxes_by_rank

# %%
# Load it three ways
# ------------------
# Equal parts come from ``from_rank_offsets``. For unequal ones, give the offset yourself.


def empty(*shape):
    return torch.empty(shape, device=shardbook.device())


def by_rows(rank):
    return ShardedTensor.from_rank_offsets("matrix", empty(2, 8), (0, rank, 3))


def by_columns(rank):
    return ShardedTensor.from_rank_offsets("matrix", empty(6, 2), (1, rank, 4))


def in_uneven_bands(rank):
    start, width = [(0, 5), (5, 3)][rank]
    return ShardedTensor("matrix", empty(6, width), torch.float32, (6, width), (6, 8), (0, start), None)


def load(describe):
    shard = describe(dist.get_rank())
    return shard.box, dist_checkpointing.load({"matrix": shard}, path)["matrix"].cpu()


layouts = [Layout("Saved by 4 ranks", MATRIX.shape, chunks, MATRIX)]
for describe, ranks in [(by_rows, 3), (by_columns, 4), (in_uneven_bands, 2)]:
    results = shardbook.launch(load, ranks, describe)
    loaded = torch.full_like(MATRIX, torch.nan)
    for box, values in results:
        loaded[box.slices] = values
    assert torch.equal(loaded, MATRIX)
    title = f"Loaded {describe.__name__.replace('_', ' ')}"
    layouts.append(Layout(title, MATRIX.shape, [box for box, _ in results], loaded))

draw(*layouts, title="One checkpoint, saved as a grid and loaded on three other layouts")
plt.show()

# %%
# What one rank reads
# -------------------
# When loading by rows, rank 1 wants rows 2 and 3. They cross all four stored chunks, so it reads a strip of each.

wanted = by_rows(1).box
overlaps = {writer: wanted.intersect(box) for writer, (box,) in sorted(chunks.items())}
for writer, overlap in overlaps.items():
    print(f"{overlap} from the file of rank {writer}")

draw(Layout("Coloured by the rank that wrote it", MATRIX.shape, overlaps, MATRIX), title="What rank 1 of 3 reads")
plt.show()
folder.cleanup()
