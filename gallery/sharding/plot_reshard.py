"""
Reshard a matrix across layouts
===============================

Four ranks (processes) save a 6 x 8 matrix, each holding one quarter of it. Three other jobs then
load the same checkpoint, split by rows, by columns, and into bands of unequal width. The files are
not converted in between.

Each loading rank says which rectangle of the matrix it wants, and reads the parts of the stored
pieces that overlap that rectangle. :doc:`/guide/sharding` explains the calls.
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
# :func:`shardbook.launch` runs a function on several ranks. Each rank wraps its *shard*, the part
# of the matrix that it holds, in a ``ShardedTensor`` that says where the shard belongs. A triple
# ``(axis, index, count)`` means that the axis is cut into ``count`` equal parts, and that this rank
# has part number ``index``.


def save():
    row, column = divmod(dist.get_rank(), 2)
    block = MATRIX.chunk(2, dim=0)[row].chunk(2, dim=1)[column].to(shardbook.device())
    shard = ShardedTensor.from_rank_offsets("matrix", block, (0, row, 2), (1, column, 2))
    dist_checkpointing.save({"matrix": shard}, path)


shardbook.launch(save, 4)

# %%
# The checkpoint now has four stored pieces, called *chunks*. It records the *box* of each chunk,
# which is the chunk's offset and shape within the whole matrix.

chunks = shardbook.open(path).tensors["matrix"].boxes_by_rank
for rank, (box,) in sorted(chunks.items()):
    print(f"rank {rank} wrote {box}")
assert [box.shape for (box,) in chunks.values()] == [(3, 4)] * 4

# %%
# Load it three ways
# ------------------
# To load, a rank describes the shard that it wants, with an empty tensor in place of the data.
# ``from_rank_offsets`` describes equal parts. For unequal parts, give the offset yourself.


def empty(*shape):
    return torch.empty(shape, device=shardbook.device())


def by_rows(rank):
    return ShardedTensor.from_rank_offsets("matrix", empty(2, 8), (0, rank, 3))


def by_columns(rank):
    return ShardedTensor.from_rank_offsets("matrix", empty(6, 2), (1, rank, 4))


def in_uneven_bands(rank):
    start, width = [(0, 5), (5, 3)][rank]
    return ShardedTensor(
        "matrix",
        empty(6, width),
        torch.float32,
        local_shape=(6, width),
        global_shape=(6, 8),
        global_offset=(0, start),
        axis_fragmentations=None,  # the parts are not a regular grid
    )


def load(describe):
    shard = describe(dist.get_rank())
    return shard.box, dist_checkpointing.load({"matrix": shard}, path)["matrix"].cpu()


# %%
# We run the three jobs, and put each job's shards together to check that they give the matrix.

layouts = [Layout("Saved by 4 ranks", MATRIX.shape, chunks, MATRIX)]
for describe, ranks in [(by_rows, 3), (by_columns, 4), (in_uneven_bands, 2)]:
    results = shardbook.launch(load, ranks, describe)
    loaded = torch.full_like(MATRIX, torch.nan)
    for box, values in results:
        loaded[box.slices] = values
    assert torch.equal(loaded, MATRIX)
    title = f"Loaded {describe.__name__.replace('_', ' ')}"
    layouts.append(Layout(title, MATRIX.shape, [box for box, _ in results], loaded))
folder.cleanup()

draw(*layouts, title="One checkpoint, saved as a grid and loaded on three other layouts")
plt.show()

# %%
# What one rank reads
# -------------------
# When the matrix is loaded by rows, rank 1 wants rows 2 and 3. Those rows cross all four chunks, so
# the rank needs four values from each.

wanted = by_rows(1).box
overlaps = {writer: wanted.intersect(box) for writer, (box,) in sorted(chunks.items())}
for writer, overlap in overlaps.items():
    print(f"{overlap} comes from the file of rank {writer}")
assert [overlap.numel for overlap in overlaps.values()] == [4, 4, 4, 4]

# %%
# In the figure, each of those strips has the colour of the rank that saved it. Rank 1 does not need
# the hatched rows.

strips = Layout("Coloured by the rank that saved them", MATRIX.shape, overlaps, MATRIX)
draw(strips, title="The values that rank 1 needs when loading by rows")
plt.show()
