"""
Where each weight lies in Megatron's buckets
============================================

By default, megatron-core 0.19.2 saves Adam's state as flat *buckets*, with nothing to say which weight lies where. This
script works that out for a two-layer Qwen3 that three data-parallel ranks trained, draws it, and rewrites the state
under the names of the weights, so that the run can resume on another layout.

The guide explains the rule, in :doc:`/guide/optimizers`.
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
# The weights lie in the reverse of the order in which the model registers them, so the output layer is first and the
# embedding last. Each starts at a multiple of 64. The file itself confirms this: at every place, the float32 master
# weights round to the saved bfloat16 weight.

found = places(checkpoint)
buckets = list(dict.fromkeys(place.bucket for place in found))

assert (found[0].key, found[-1].key) == ("output_layer.weight", "embedding.word_embeddings.weight")
for place in found:
    is_up = place.key.endswith("fc1.weight") and place.box.offset[1] > 0  # these rows follow the gate's without a gap
    assert is_up or place.start % 64 == 0
    assert torch.equal(place.state(tensors, "param").read().bfloat16(), place.weight(tensors).read())
print(f"{len(found)} places in {len(buckets)} buckets, all confirmed.")

# %%
# Draw them
# ---------
# The narrow strips are the norms, and what is hatched is padding. The marks under a bucket show where it was cut among
# the three ranks, with no regard for the weights.

OWNERS = ["layer 0", "layer 1", "outside the layers"]
figure, axes = plt.subplots(figsize=(9, 4.2), layout="constrained")
for row, bucket in enumerate(buckets):
    master = tensors[f"{bucket}.param"]
    axes.barh(row, master.numel, 0.6, color="white", edgecolor="#999999", hatch="/////", linewidth=0.5)
    for place in (place for place in found if place.bucket == bucket):
        owner = place.box.offset[0] if ".layers." in place.key else 2
        axes.barh(row, place.box.numel, 0.6, place.start, color=rank_colour(owner), edgecolor=INK, linewidth=0.5)
        if "norm" not in place.key:
            label = re.sub(r".*\.(linear_)?", "", place.key.removesuffix(".weight"))
            if label == "fc1":
                label += " up" if place.box.offset[1] else " gate"
            axes.text(place.start + place.box.numel / 2, row, label, ha="center", va="center", color=INK)
    for rank, chunks in master.boxes_by_rank.items():
        axes.text(min(chunks).offset[0], row + 0.32, f"▏rank {rank}", va="top", fontsize=8, color=INK)

axes.set_yticks(range(len(buckets)), [f"bucket {row}" for row in range(len(buckets))])
axes.set(
    xlabel="Index in the bucket", ylim=(len(buckets) - 0.35, -0.45), title="The buckets of a real Megatron checkpoint"
)
axes.grid(False)
legend = [Patch(color=rank_colour(number), label=owner) for number, owner in enumerate(OWNERS)]
axes.legend(handles=legend, loc="lower right", frameon=False)
plt.show()

# %%
# Give the state its names
# ------------------------
# With ``tp`` or ``pp``, :func:`shardbook.convert` rewrites the buckets. The sample comes with the state that the live
# optimizer held, and the result equals it bit for bit.

with tempfile.TemporaryDirectory() as folder:
    shardbook.convert(case / "checkpoint", Path(folder, "named"), to="torch_dist", tp=1)
    named = shardbook.open(Path(folder, "named")).tensors
    live = load_file(case / "expected_optimizer.safetensors")
    for name, expected in live.items():
        weight, _, kind = name.rpartition(".")
        assert torch.equal(named[f"optimizer.state.{kind}.{weight}"].read(), expected)
print(f"{len(live)} tensors equal the live optimizer's.")
