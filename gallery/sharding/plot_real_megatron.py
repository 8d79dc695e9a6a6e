"""
Open a checkpoint that real Megatron wrote
==========================================

This script looks inside a checkpoint that megatron-core 0.12.3 saved, shows which rank wrote which
part, and loads one weight on a different layout of ranks. It does not need Megatron.

The checkpoint holds a two-layer GPT and the state of Megatron's distributed optimizer. Four ranks
saved it, at TP2 x DP2: tensor parallelism (TP) split the large weights between two ranks, and data
parallelism (DP) kept two copies of that pair. See :doc:`/guide/introduction` for the other formats,
and :doc:`/guide/migrating` for moving such a checkpoint to a newer Megatron.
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
# :func:`shardbook.inspect` describes a checkpoint without reading its weights. We print the summary
# at the top of its report. The summary calls the model a Llama, because this GPT has that
# architecture.

summary = str(shardbook.inspect(path)).split("\n\n")[0]
print(summary.removeprefix(f"{path}\n"))

# %%
# :func:`shardbook.open` gives access to the tensors. Here are the model's weights, each with the
# number of *chunks*, or pieces, in which it is stored. Megatron stacks the layers, so the first
# axis of every ``decoder.layers`` weight has length 2.

checkpoint = shardbook.open(path)


def chunks_of(key):
    return [box for boxes in checkpoint.tensors[key].boxes_by_rank.values() for box in boxes]


print(f"{'weight':60}{'shape':13}chunks")
for key, tensor in sorted(checkpoint.tensors.items()):
    if not key.startswith("optimizer."):
        print(f"{key:60}{list(tensor.shape)!s:13}{len(chunks_of(key)):6}")
    if key.startswith("decoder.layers."):
        assert tensor.shape[0] == 2

# %%
# The training arguments are in the *common state*, the part of a checkpoint that is the same on
# every rank and is saved once. One argument, ``model_type``, is an instance of a Megatron class.
# Shardbook never runs code that a file names, so it returns an inert placeholder for that value.

args = checkpoint.common["args"]
for name in ("num_layers", "hidden_size", "params_dtype", "model_type"):
    print(f"{name} = {getattr(args, name)}")
assert repr(args.model_type).startswith("<inert megatron.")

# %%
# Who wrote what
# --------------
# The figure shows the chunks of three weights and of one optimizer tensor, Adam's ``exp_avg``. Each
# chunk has the colour of the rank that wrote it.

QKV = "decoder.layers.self_attention.linear_qkv.weight"
PROJ = "decoder.layers.self_attention.linear_proj.weight"
FC1 = "decoder.layers.mlp.linear_fc1.weight"
EXP_AVG = "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc2.weight"
TITLES = {
    QKV: "linear_qkv",
    PROJ: "linear_proj",
    FC1: "linear_fc1",
    EXP_AVG: "exp_avg of linear_fc2",
}

layouts = []
for key, title in TITLES.items():
    tensor = checkpoint.tensors[key]
    layouts.append(Layout(f"{title} {list(tensor.shape)}", tensor.shape, tensor.boxes_by_rank))

figure = draw(*layouts, title="Chunks of a real Megatron checkpoint, by the rank that wrote them")
for axes in figure.axes:
    axes.set_xticks(axes.get_xticks(), ["layer 0", "layer 1"])
    axes.set_ylabel("row", fontsize=8)
plt.show()

# %%
# Tensor parallelism halves ``linear_qkv`` by rows, and ``linear_proj`` by columns. ``linear_fc1``
# has four bands, because it joins the MLP's gate and up projections, and each rank's gate rows and
# up rows are :doc:`stored apart </guide/transformations>`.

assert {box.shape for box in chunks_of(QKV)} == {(1, 16, 16)}  # of 32 rows and 16 columns
assert {box.shape for box in chunks_of(PROJ)} == {(1, 16, 8)}  # of 16 rows and 16 columns
assert {box.shape for box in chunks_of(FC1)} == {(1, 6, 16)}  # of 24 rows and 16 columns

# %%
# Ranks 2 and 3 hold copies of the weights of ranks 0 and 1. The save was
# :doc:`fully parallel </guide/strategies>`, so all four ranks shared the work of writing them.
#
# The optimizer's state has no copies. The distributed optimizer keeps it in one flat buffer, and
# gives each data-parallel rank a slice. Here, ranks 0 and 1 have the state of layer 1, and ranks 2
# and 3 have the state of layer 0.

assert sorted(checkpoint.tensors[QKV].boxes_by_rank) == [0, 1, 2, 3]

state_by_rank = checkpoint.tensors[EXP_AVG].boxes_by_rank
assert {rank: box.offset[0] for rank, (box,) in state_by_rank.items()} == {0: 1, 1: 1, 2: 0, 3: 0}

# %%
# Load on another layout
# ----------------------
# Now we load ``linear_qkv`` with tensor parallelism over four ranks, not two. Each rank asks for a
# quarter of the rows of each layer. It asks for float32, so the stored bfloat16 values are cast.
# The sample includes the tensors that the model held when it was saved, and we compare with those.


def load_my_rows():
    wanted = []
    for layer in range(2):
        empty = torch.empty(8, 16, device=shardbook.device())
        offsets = (0, layer, 2), (1, dist.get_rank(), 4)  # each is (axis, index, count)
        # prepend_axis_num=1: the stored tensor has a layer axis that the local tensor lacks.
        wanted.append(ShardedTensor.from_rank_offsets(QKV, empty, *offsets, prepend_axis_num=1))
    with warnings.catch_warnings(action="ignore"):  # `load` warns about the placeholders
        return torch.stack(dist_checkpointing.load({"layers": wanted}, path)["layers"]).cpu()


loaded = torch.cat(shardbook.launch(load_my_rows, 4), dim=1)
assert loaded.dtype == torch.float32
assert torch.equal(loaded, load_file(case / "expected.safetensors")[QKV].float())
print(f"All {loaded.numel():,} values match.")
