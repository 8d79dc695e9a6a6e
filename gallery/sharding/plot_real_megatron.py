"""
Open a checkpoint that real Megatron wrote
==========================================

megatron-core 0.12.3 saved this two-layer GPT from four ranks, at TP2 x DP2, with its distributed optimizer. Megatron is
not installed here. We look inside, see who wrote what, and load a weight on a layout that never existed.

See :doc:`/guide/introduction` for the other formats, and :doc:`/guide/migrating` for moving this one to a newer
Megatron.
"""

import warnings

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardbook
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.drawing import Layout, draw
from shardbook.samples import sample

case = sample("megatron/mcore012_torch_dist_gpt_tp2_dp2_model_space")
path = case / "checkpoint"

# %%
# What is in it
# -------------
# :func:`shardbook.inspect` reads only metadata. Layers are stacked along the first axis of each weight.

report = shardbook.inspect(path)
print(str(report).removeprefix(f"{path}\n"))

# %%
# The training arguments are in the common state. One of them is an enum of Megatron's, which comes back as an inert
# placeholder: no code that a file names is ever run.

checkpoint = shardbook.open(path)
args = checkpoint.common["args"]
print(args.num_layers, args.hidden_size, args.params_dtype, args.model_type)

# %%
# Who wrote what
# --------------
# Tensor parallelism cuts ``linear_qkv`` by rows and ``linear_proj`` by columns. ``linear_fc1`` has four bands, because
# each rank's gate rows and up rows are :doc:`stored apart </guide/transformations>`. The save was
# :doc:`fully parallel </guide/strategies>`, so ranks 2 and 3 wrote some of the weights that they share with 0 and 1.
# The optimizer's state is not shared: it is cut from a flat buffer, and each slice has one holder.

layouts = []
for title, key in {
    "linear_qkv": "decoder.layers.self_attention.linear_qkv.weight",
    "linear_proj": "decoder.layers.self_attention.linear_proj.weight",
    "linear_fc1": "decoder.layers.mlp.linear_fc1.weight",
    "exp_avg of linear_fc2": "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc2.weight",
}.items():
    tensor = checkpoint.tensors[key]
    layouts.append(Layout(f"{title} {list(tensor.shape)}", tensor.shape, tensor.boxes_by_rank))

draw(*layouts, title="Chunks of a real Megatron checkpoint, by writing rank, with a panel for each layer")
plt.show()

# %%
# Load on another layout
# ----------------------
# Four tensor-parallel ranks each take a quarter of the QKV rows of both layers, cast to float32. The sample comes with
# the tensors that were put into the model before it was saved, so there is something to compare with.

KEY = "decoder.layers.self_attention.linear_qkv.weight"


def load_my_rows():
    rows = (1, dist.get_rank(), 4)
    layers = [
        ShardedTensor.from_rank_offsets(
            KEY, torch.empty(8, 16, device=shardbook.device()), (0, layer, 2), rows, prepend_axis_num=1
        )
        for layer in range(2)
    ]
    with warnings.catch_warnings(action="ignore"):  # `load` warns of the placeholders seen above
        return torch.stack(dist_checkpointing.load({"layers": layers}, path)["layers"]).cpu()


loaded = torch.cat(shardbook.launch(load_my_rows, 4), dim=1)
assert torch.equal(loaded, load_file(case / "expected.safetensors")[KEY].float())
print(f"{loaded.numel():,} values match.")
