"""
Reshard experts from EP2 to EP4
===============================

In a mixture-of-experts model, expert parallelism (EP) gives each rank some of the experts of each
layer. This script takes a checkpoint whose eight experts were saved from two ranks (EP2), and loads
them on four ranks (EP4).

The checkpoint is a small DeepSeek-V3 that Megatron-Bridge 0.6.2 saved. We load one weight of each
expert, ``linear_fc2``. :doc:`/guide/mixture-of-experts` explains how experts are named and stored.
"""

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist

import shardbook
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.drawing import Layout, draw
from shardbook.samples import sample

MODEL = sample("models/deepseek_v3_bridge_ep2")
CHECKPOINT = MODEL / "checkpoint/iter_0000000"
KEY = "decoder.layers.1.mlp.experts.experts.linear_fc2.weight"

# %%
# Who saved each expert
# ---------------------
# The checkpoint stacks the weights of a layer's experts into one tensor, whose first axis counts
# the experts. Each expert is stored as a separate piece, so the offset of a piece along that axis
# is the expert's number. Rank 0 saved the first four experts, and rank 1 the other four.

stored = shardbook.open(CHECKPOINT).tensors[KEY]
EXPERTS, *SHAPE = stored.shape
saved = [sorted(box.offset[0] for box in stored.boxes_by_rank[rank]) for rank in range(2)]
assert saved == [[0, 1, 2, 3], [4, 5, 6, 7]]

# %%
# Load them on four ranks
# -----------------------
# A rank asks for its experts by their numbers in the whole layer, from 0 to 7. It does not need to
# know how many ranks saved them.


def load():
    count = EXPERTS // dist.get_world_size()
    wanted = []
    for expert in range(dist.get_rank() * count, (dist.get_rank() + 1) * count):
        empty = torch.empty(SHAPE, dtype=torch.bfloat16, device=shardbook.device())
        offset = (0, expert, EXPERTS)  # (axis, index, count)
        # prepend_axis_num=1: the stored tensor has an expert axis that the local tensor lacks.
        wanted.append(ShardedTensor.from_rank_offsets(KEY, empty, offset, prepend_axis_num=1))
    state = dist_checkpointing.load({"experts": wanted}, CHECKPOINT)
    return [weight.cpu() for weight in state["experts"]]


weights_by_rank = shardbook.launch(load, 4)

# %%
# All experts have the same shape, so loading the wrong one would raise no error. To check, we find
# each loaded weight by its values among the model's Hugging Face weights, where every expert has
# its own name.

hf = shardbook.open(MODEL / "hf_weights.safetensors").tensors
known = [hf[f"model.layers.1.mlp.experts.{n}.down_proj.weight"].read() for n in range(EXPERTS)]

loaded = []
for rank, weights in enumerate(weights_by_rank):
    loaded.append([n for weight in weights for n in range(EXPERTS) if weight.equal(known[n])])
    print(f"rank {rank} got experts {loaded[rank]}")
assert loaded == [[0, 1], [2, 3], [4, 5], [6, 7]]

# %%
# The experts on their ranks
# --------------------------
# Each cell is one expert. It shows the expert's number, and has the colour of its rank.


def picture(title, experts_by_rank):
    boxes = [[((expert,), (1,)) for expert in experts] for experts in experts_by_rank]
    return Layout(title, (EXPERTS,), boxes, torch.arange(EXPERTS))


layouts = picture("Saved by two ranks (EP2)", saved), picture("Loaded by four ranks (EP4)", loaded)
figure = draw(*layouts, columns=1, title="Experts 0 to 7, coloured by their rank")
for axes in figure.axes:
    axes.set_xticks([])
plt.show()
