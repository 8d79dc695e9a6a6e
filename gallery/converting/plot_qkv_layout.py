"""
The QKV layout, and what plain stacking does
============================================

Hugging Face keeps queries, keys and values in three matrices, and Megatron keeps them in one. The obvious way to join
them, one after another, has the right shape and loads without complaint. This script draws the right order, then
measures the damage of the obvious one on a GPT that Megatron saved.

The guide explains the command in :doc:`/guide/converting`.
"""

import tempfile

import matplotlib.pyplot as plt
import torch

import shardbook
from shardbook.drawing import Layout, draw, rank_colour
from shardbook.samples import sample

case = sample("nemo/gpt_sharded_torch_dist")
with tempfile.TemporaryDirectory() as folder:
    shardbook.convert(case / "checkpoint.nemo", f"{folder}/hf", to="hf")
    shardbook.convert(f"{folder}/hf", f"{folder}/megatron", to="torch_dist")
    config = shardbook.open(f"{folder}/hf").config
    hf = {name: tensor.read().float() for name, tensor in shardbook.open(f"{folder}/hf").tensors.items()}
    megatron = shardbook.open(f"{folder}/megatron")
    converted = megatron.tensors["decoder.layers.self_attention.linear_qkv.weight"][0].float()

HEADS, GROUPS, SIZE = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
stacked = torch.cat([hf[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"])

# %%
# Where each head goes
# --------------------
# The model has four query heads in two KV groups. Megatron reads the matrix a group at a time: that group's query
# heads, its key head, then its value head. So at TP=2 each rank can take one half, and have all that it needs.

kinds = ["query"] * HEADS + ["key"] * GROUPS + ["value"] * GROUPS
numbers = [*range(HEADS), *range(GROUPS), *range(GROUPS)]


def heads_in(title, matrix):
    """Find each head of `matrix` among Hugging Face's, by its values."""
    found = [[torch.equal(head, each) for each in stacked.split(SIZE)].index(True) for head in matrix.split(SIZE)]
    boxes = {kind: [((at,), (1,)) for at, head in enumerate(found) if kinds[head] == kind] for kind in kinds}
    return Layout(title, (len(found),), boxes, torch.tensor([numbers[head] for head in found]))


draw(
    heads_in("Converted: group by group", converted),
    heads_in("Plainly stacked", stacked),
    columns=1,
    title="The heads of linear_qkv, numbered within their kind",
)
plt.show()

# %%
# What the model computes
# -----------------------
# Given the stacked matrix, Megatron takes query heads 2 and 3 for the first group's key and value, and both key heads
# for queries. Here is the first layer's attention over the whole vocabulary, with the matrix cut as Megatron
# cuts it. RoPE is left out, since it is the same on both sides.

tokens = hf["model.embed_tokens.weight"]
hidden = torch.rms_norm(tokens, tokens.shape[-1:], hf["model.layers.0.input_layernorm.weight"])


def attend(query, key, value):
    heads = [each.reshape(len(hidden), -1, SIZE).transpose(0, 1) for each in (query, key, value)]
    return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)


def as_megatron(fused):
    groups = (hidden @ fused.T).view(len(hidden), GROUPS, -1)
    return attend(*groups.split([HEADS // GROUPS * SIZE, SIZE, SIZE], dim=-1))


expected = attend(*(hidden @ hf[f"model.layers.0.self_attn.{part}_proj.weight"].T for part in "qkv"))
outputs = {"Converted": as_megatron(converted), "Plainly stacked": as_megatron(stacked)}
errors = {name: float((output - expected).norm() / expected.norm()) for name, output in outputs.items()}
assert errors["Converted"] < 1e-6 and errors["Plainly stacked"] > 0.5

figure, panels = plt.subplots(1, 2, figsize=(7, 3.4), sharex=True, sharey=True, layout="constrained")
for axes, colour, (name, output) in zip(panels, (2, 5), outputs.items(), strict=True):
    axes.scatter(expected.flatten(), output.flatten(), s=14, color=rank_colour(colour))
    axes.set(title=f"{name}: {errors[name]:.0%} error", xlabel="with Hugging Face's three matrices")
panels[0].set_ylabel("with Megatron's one")
figure.suptitle("Each value of the attention output")
plt.show()

# %%
# The wrong outputs are as large as the right ones and unrelated to them. Nothing overflows, so training starts and the
# loss falls, as the model learns its attention again from nothing. A round trip does not show the mistake either,
# since cutting the stack apart undoes it. Only comparing outputs does.
