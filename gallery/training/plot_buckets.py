"""
Where each weight lies in Megatron's buckets
============================================

By default, megatron-core 0.19.2 saves Adam's state as *buckets*: flat tensors that hold the state
of many weights, with no record of which weight lies where. This script works out where each weight
lies, and draws the result.

It then rewrites the state under the names of the weights, so that the run can resume with a
different parallel layout. The sample is a two-layer Qwen3 that three data-parallel ranks trained.
:doc:`/guide/optimizers` explains how Megatron fills the buckets.
"""

import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.patches import Patch
from safetensors.torch import load_file

import shardbook
from shardbook.drawing import INK, rank_colour
from shardbook.models.placement import places
from shardbook.samples import sample

case = sample("models/optim_qwen3_te_dp3_buckets")
checkpoint = shardbook.open(case / "checkpoint")
tensors = checkpoint.tensors

# %%
# Find the places, and confirm them
# ---------------------------------
# ``places`` says in which bucket, and from which index, the state of each weight is stored. It
# follows two rules of Megatron's. The weights lie in the reverse of the order in which the model
# registers them, so the output layer is first and the embedding is last. Each weight starts at a
# multiple of 64.
#
# ``linear_fc1`` gets two places, for its gate rows and its up rows. They are one weight, so the up
# rows follow the gate rows without a gap.

found = places(checkpoint)
buckets = list(dict.fromkeys(place.bucket for place in found))
print(f"Found {len(found)} places in {len(buckets)} buckets.")


def is_up_rows(place):
    return place.key.endswith("fc1.weight") and place.box.offset[1] > 0


assert found[0].key == "output_layer.weight"
assert found[-1].key == "embedding.word_embeddings.weight"
assert all(place.start % 64 == 0 for place in found if not is_up_rows(place))

# %%
# The checkpoint lets us confirm every place. Beside Adam's state, the buckets hold the *master
# weights*, the optimizer's float32 copy of the model. If a place is right, the master weights there
# round to the bfloat16 weight that is saved under its own name.

for place in found:
    master_weight = place.state(tensors, "param").read()
    assert torch.equal(master_weight.bfloat16(), place.weight(tensors).read())

# %%
# Draw them
# ---------
# Each row of the figure is one bucket. The narrow strips without a label are the weights of the
# normalization layers. The marks under a bucket show where each rank's share starts. Megatron
# divides a bucket without regard for the weights, so a share can start in the middle of one.

starts = {
    bucket: {
        rank: min(chunks).offset[0]
        for rank, chunks in tensors[f"{bucket}.param"].boxes_by_rank.items()
    }
    for bucket in buckets
}
assert any(p.start < starts[p.bucket][1] < p.start + p.box.numel for p in found)

COLOURS = {"layer 0": rank_colour(6), "layer 1": rank_colour(5), "other weights": rank_colour(4)}
PADDING = {"facecolor": "white", "edgecolor": "#999999", "hatch": "/////", "linewidth": 0.5}

figure, axes = plt.subplots(figsize=(9, 4.4), layout="constrained")
for row, bucket in enumerate(buckets):
    axes.barh(row, tensors[f"{bucket}.param"].numel, 0.6, **PADDING)
    for rank, start in starts[bucket].items():
        axes.plot([start, start], [row + 0.3, row + 0.55], color=INK, linewidth=1)
        axes.text(start + 10, row + 0.45, f"rank {rank}", va="center", fontsize=8, color=INK)
for place in found:
    row, size = buckets.index(place.bucket), place.box.numel
    owner = f"layer {place.box.offset[0]}" if ".layers." in place.key else "other weights"
    axes.barh(row, size, 0.6, place.start, color=COLOURS[owner], edgecolor=INK, linewidth=0.5)
    if "norm" not in place.key:
        label = re.sub(r".*\.(linear_)?", "", place.key.removesuffix(".weight"))
        if label == "fc1":
            label += " up" if is_up_rows(place) else " gate"
        axes.text(place.start + size / 2, row, label, ha="center", va="center", color=INK)

axes.set_yticks(range(len(buckets)), [f"bucket {row}" for row in range(len(buckets))])
axes.set(title="The buckets of a real Megatron checkpoint", xlabel="index in the bucket")
axes.set_ylim(len(buckets) - 0.35, -0.45)
legend = [Patch(facecolor=colour, label=owner) for owner, colour in COLOURS.items()]
legend.append(Patch(**PADDING, label="padding"))
figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False)
plt.show()

# %%
# Give the state its names
# ------------------------
# When you give :func:`shardbook.convert` a tensor-parallel size ``tp`` or a pipeline-parallel size
# ``pp``, it replaces the buckets with tensors that are named after the weights. The sample includes
# the state that Megatron's optimizer held in memory, and the result equals that state bit for bit.

in_memory = load_file(case / "expected_optimizer.safetensors")
with tempfile.TemporaryDirectory() as folder:
    shardbook.convert(case / "checkpoint", Path(folder, "named"), to="torch_dist", tp=1)
    named = shardbook.open(Path(folder, "named")).tensors
    assert not any(f"{bucket}.param" in named for bucket in buckets)
    for name, expected in in_memory.items():
        weight, _, kind = name.rpartition(".")
        assert torch.equal(named[f"optimizer.state.{kind}.{weight}"].read(), expected)
print(f"All {len(in_memory)} tensors equal the state that the optimizer held.")
