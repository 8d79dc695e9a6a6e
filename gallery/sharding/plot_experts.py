"""
Reshard experts from EP2 to EP4
===============================

Megatron-Bridge 0.6.2 saved a small DeepSeek-V3 with its eight experts spread over two ranks, which is expert
parallelism of 2, or EP2. Four ranks load the experts' ``linear_fc2``, two experts each. Each loaded weight is then
looked up by its values among the model's Hugging Face weights, which proves that every rank got the right experts.

The guide explains the key and the offsets in :doc:`/guide/mixture-of-experts`.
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
# The first axis of this tensor counts the experts, and each expert is one stored chunk.

stored = shardbook.open(CHECKPOINT).tensors[KEY]
EXPERTS, *SHAPE = stored.shape
saved = [sorted(box.offset[0] for box in boxes) for _, boxes in sorted(stored.boxes_by_rank.items())]
assert saved == [[0, 1, 2, 3], [4, 5, 6, 7]]

# %%
# Load them on four ranks
# -----------------------
# A rank asks for its experts by their global numbers. It need not know how many ranks saved them.


def load():
    count = EXPERTS // dist.get_world_size()
    wanted = []
    for local in range(count):
        empty = torch.empty(SHAPE, dtype=torch.bfloat16, device=shardbook.device())
        place = (0, dist.get_rank() * count + local, EXPERTS)
        wanted.append(ShardedTensor.from_rank_offsets(KEY, empty, place, prepend_axis_num=1))
    state = dist_checkpointing.load({"experts": wanted}, CHECKPOINT)
    return [weight.cpu() for weight in state["experts"]]


hf = shardbook.open(MODEL / "hf_weights.safetensors").tensors
known = [hf[f"model.layers.1.mlp.experts.{n}.down_proj.weight"].read() for n in range(EXPERTS)]

loaded = []
for rank, weights in enumerate(shardbook.launch(load, 4)):
    loaded.append([n for weight in weights for n in range(EXPERTS) if weight.equal(known[n])])
    print(f"rank {rank} got experts {loaded[rank]}")
assert loaded == [[0, 1], [2, 3], [4, 5], [6, 7]]

# %%
# The experts on their ranks
# --------------------------
# Each cell is one expert, with its global number.


def picture(title, experts_by_rank):
    boxes = [[((expert,), (1,)) for expert in experts] for experts in experts_by_rank]
    return Layout(title, (EXPERTS,), boxes, torch.arange(EXPERTS))


layouts = picture("Saved at EP2", saved), picture("Loaded at EP4", loaded)
figure = draw(*layouts, columns=1, title="Experts 0 to 7, coloured by their rank")
for axes in figure.axes:
    axes.set_xticks([])
plt.show()
