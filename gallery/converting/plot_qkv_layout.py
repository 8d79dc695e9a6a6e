"""
The QKV layout, and what plain stacking does
============================================

Hugging Face keeps an attention layer's query, key and value (QKV) weights in three matrices, and
Megatron keeps them in one. Stacking the three matrices gives the right shape, so the result loads
without an error, but its rows are in the wrong order.

This script draws the order that Megatron expects, and measures what the wrong order does to a GPT
that Megatron saved. :doc:`/guide/converting` explains the conversion command.
"""

import tempfile
import warnings

import matplotlib.pyplot as plt
import torch
from torch.nn import functional as F

import shardbook
from shardbook.drawing import Layout, draw, rank_colour
from shardbook.samples import sample

# %%
# Join the three matrices in two ways
# -----------------------------------
# We convert a sample checkpoint to Hugging Face's format, to get the first layer's three matrices.
# Then we join them again: once with :func:`shardbook.convert`, and once by plain stacking. Only the
# converted matrix equals the one that Megatron saved.

KEY = "decoder.layers.self_attention.linear_qkv.weight"  # its first axis counts the layers
source = sample("nemo/gpt_sharded_torch_dist/checkpoint.nemo")

with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*no tokenizer")  # the sample has none, and we need none
    shardbook.convert(source, f"{folder}/hf", to="hf")
    shardbook.convert(f"{folder}/hf", f"{folder}/megatron", to="torch_dist")
    exported = shardbook.open(f"{folder}/hf")
    config = exported.config
    hf = {name: tensor.read().float() for name, tensor in exported.tensors.items()}
    converted = shardbook.open(f"{folder}/megatron").tensors[KEY][0].float()

separate = [hf[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"]
stacked = torch.cat(separate)

original = shardbook.open(source).tensors[f"model.{KEY}"][0].float()
assert torch.equal(converted, original)
assert stacked.shape == original.shape and not torch.equal(stacked, original)

# %%
# Where each head goes
# --------------------
# The model uses grouped-query attention. Its four query heads form two groups, and each group
# shares one key head and one value head. Megatron stores the matrix one group at a time: the
# group's query heads, then its key head, then its value head. With tensor parallelism over two
# ranks, each rank can then take one half of the matrix and have a whole group.
#
# To see the order, we identify each head's rows by their values.

HEADS, GROUPS = config["num_attention_heads"], config["num_key_value_heads"]
HEAD_SIZE = config["head_dim"]
known_heads = {
    (kind, number): rows
    for kind, matrix in zip(("query", "key", "value"), separate, strict=True)
    for number, rows in enumerate(matrix.split(HEAD_SIZE))
}


def heads_in(matrix):
    """The kind and the number of each head, from the first rows of `matrix` to the last."""
    parts = matrix.split(HEAD_SIZE)
    return [head for part in parts for head, rows in known_heads.items() if rows.equal(part)]


assert heads_in(converted)[:4] == [("query", 0), ("query", 1), ("key", 0), ("value", 0)]
assert heads_in(converted)[4:] == [("query", 2), ("query", 3), ("key", 1), ("value", 1)]


def picture(title, matrix):
    kinds, numbers = zip(*heads_in(matrix), strict=True)
    boxes = {kind: [] for kind in kinds}
    for position, kind in enumerate(kinds):
        boxes[kind].append(((position,), (1,)))  # an offset and a shape
    return Layout(title, (len(kinds),), boxes, torch.tensor(numbers))


figure = draw(
    picture("Converted: one group after the other", converted),
    picture("Plainly stacked: all queries, all keys, all values", stacked),
    columns=1,
    title="The order of the heads in linear_qkv",
)
for axes in figure.axes:
    axes.set_xticks([])
figure.axes[-1].set_xlabel("each cell is one head's rows, and shows that head's number")
plt.show()

# %%
# What the model computes
# -----------------------
# Megatron assumes the upper order whichever matrix it is given. So in the stacked matrix it takes
# query heads 2 and 3 for the first group's key and value, and both key heads for queries.
#
# We compute the first layer's attention in plain PyTorch, splitting the matrix as Megatron does.
# The input is one sequence that has every token of the vocabulary. We leave out the rotary position
# embedding (RoPE), which is the same in both formats.

tokens = hf["model.embed_tokens.weight"]
hidden = torch.rms_norm(tokens, tokens.shape[-1:], hf["model.layers.0.input_layernorm.weight"])


def attend(*qkv):
    heads = [each.reshape(len(hidden), -1, HEAD_SIZE).transpose(0, 1) for each in qkv]
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).flatten()


def attend_as_megatron(matrix):
    groups = (hidden @ matrix.T).view(len(hidden), GROUPS, -1)
    return attend(*groups.split([HEADS // GROUPS * HEAD_SIZE, HEAD_SIZE, HEAD_SIZE], dim=-1))


expected = attend(*(hidden @ matrix.T for matrix in separate))
right, wrong = attend_as_megatron(converted), attend_as_megatron(stacked)
torch.testing.assert_close(right, expected)

figure, panels = plt.subplots(1, 2, figsize=(8, 3.6), sharey=True, layout="constrained")
figure.suptitle("The attention output, with one point for each value")
outputs = {"Converted": right, "Plainly stacked": wrong}
for axes, colour, (name, output) in zip(panels, (2, 5), outputs.items(), strict=True):
    error = (output - expected).norm() / expected.norm()
    axes.scatter(expected, output, s=14, color=rank_colour(colour))
    axes.set(title=f"{name}: {error:.0%} relative error", xlabel="output from the three matrices")
panels[0].set_ylabel("output from the joined matrix")
plt.show()

# %%
# On the left, every point lies on the diagonal, because the two outputs are equal. On the right,
# the wrong outputs are about as large as the correct ones, and almost uncorrelated with them.

assert 0.5 < wrong.norm() / expected.norm() < 2
assert torch.corrcoef(torch.stack([wrong, expected]))[0, 1].abs() < 0.2

# %%
# Nothing overflows, so no error would stop you from training or serving this model. Converting it
# back would not reveal the mistake either, because cutting the stack apart returns the three
# original matrices. To test a converter, compare the outputs of the two models.
