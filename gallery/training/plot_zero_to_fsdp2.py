"""
From ZeRO-3 on three ranks to FSDP2 on two
==========================================

This script resumes a DeepSpeed run under FSDP2, PyTorch's fully sharded data parallelism, on a
different number of ranks. It gets the same losses as DeepSpeed did, and does not need DeepSpeed.

The sample comes from DeepSpeed 0.20.3, which trained a small GPT on three ranks with ZeRO stage 3.
That stage shards both the weights and the optimizer's state. DeepSpeed saved at step 15, and went
on to step 30. :doc:`/guide/zero` explains its files.
"""

import json
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import shardbook
from shardbook import dist_checkpointing
from shardbook.drawing import Layout, draw
from shardbook.samples import sample
from shardbook.training import GPT, GPTConfig, ToyLanguage

run = sample("deepspeed/gpt_zero3/checkpoint")
about = json.loads(sample("deepspeed/gpt_zero3/about.json").read_text())
deepspeed_losses = about["losses"]
CONFIG = GPTConfig(**about["sizes"])
DATA = ToyLanguage(CONFIG.vocab_size, CONFIG.sequence_length)
BATCH, SAVED_STEP, LAST_STEP = 12, 15, 30

# %%
# Convert once
# ------------
# :func:`shardbook.convert` rewrites DeepSpeed's files as a checkpoint that any number of ranks can
# load. Each weight keeps its name from the model's state dict. Adam's *moments*, its two running
# averages ``exp_avg`` and ``exp_avg_sq``, are stored as ``optimizer.state.<moment>.<weight>``.

layout = shardbook.open(run).details["layout"]
assert layout == "ZeRO stage 3 on 3 ranks"

folder = tempfile.TemporaryDirectory()
path = f"{folder.name}/converted"
shardbook.convert(run, path, to="torch_dist")

WEIGHT = "decoder.layers.0.self_attention.linear_proj.weight"
for key in sorted(shardbook.open(path).tensors):
    if key.endswith(WEIGHT):
        print(key)

# %%
# Resume under FSDP2
# ------------------
# The checkpoint's *common state*, the part that is not sharded, holds DeepSpeed's parameter groups.
# Each group lists its weights by name, and has its learning rate and Adam's step count. We build
# the optimizer from those groups, give it empty moments, and let ``load`` fill the weights and the
# moments.


def restore(with_moments):
    model = GPT(CONFIG).to(shardbook.device())
    mesh = init_device_mesh(shardbook.device().type, (dist.get_world_size(),))
    for module in (*model.decoder.layers, model):
        fully_shard(module, mesh=mesh)
    weights = dict(model.named_parameters())

    common = dist_checkpointing.load_common_state_dict(path)
    assert common["global_steps"] == SAVED_STEP
    groups = common["optimizer"]["param_groups"]
    optimizer = torch.optim.AdamW(
        [group | {"params": [weights[name] for name in group["params"]]} for group in groups]
    )

    wanted = model.state_dict()
    for group in groups if with_moments else []:
        for name in group["params"]:
            state = optimizer.state[weights[name]]
            state["step"] = torch.tensor(float(group["step"]))
            for moment in ("exp_avg", "exp_avg_sq"):
                state[moment] = torch.zeros_like(weights[name])
                wanted[f"optimizer.state.{moment}.{name}"] = state[moment]
    dist_checkpointing.load(wanted, path)  # fills the tensors in place
    return model, optimizer


# %%
# Two ranks train from step 15 to step 30. For comparison they do so twice: with the moments, and
# with the weights alone, which is all that DeepSpeed's ``zero_to_fp32`` script gives you.


def resume(with_moments):
    model, optimizer = restore(with_moments)
    share, losses = BATCH // dist.get_world_size(), []
    for step in range(SAVED_STEP, LAST_STEP):
        batch = DATA.batch(step * BATCH + dist.get_rank() * share, share)
        tokens, targets = (part.to(shardbook.device()) for part in batch)
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # as DeepSpeed does by default
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / dist.get_world_size())
    return losses, model.get_parameter(WEIGHT).to_local().shape


def resume_both_ways():
    return resume(with_moments=True), resume(with_moments=False)


results = shardbook.launch(resume_both_ways, 2)
(resumed, _), (weights_only, _) = results[0]
folder.cleanup()

gaps = {}
for name, losses in {"weights and moments": resumed, "weights only": weights_only}.items():
    gaps[name] = np.abs(np.subtract(losses, deepspeed_losses[SAVED_STEP:])).max()
    print(f"{name}: the loss differs from DeepSpeed's by at most {gaps[name]:.1e}")

# %%
# The losses
# ----------
# With the moments, the losses equal DeepSpeed's apart from rounding errors. With the weights alone,
# Adam starts afresh, and the run no longer follows DeepSpeed's curve.

assert gaps["weights and moments"] < 1e-4
assert gaps["weights only"] > 0.01

steps = range(1, LAST_STEP + 1)
figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
figure.suptitle("ZeRO-3 on three ranks, resumed under FSDP2 on two")
axes.plot(steps, deepspeed_losses, color="#1f2933", label="DeepSpeed, uninterrupted")
axes.plot(steps[SAVED_STEP:], resumed, "o", mfc="none", ms=8, label="FSDP2, weights and moments")
axes.plot(steps[SAVED_STEP:], weights_only, "x:", label="FSDP2, weights only")
axes.axvline(SAVED_STEP + 0.5, color="grey", linestyle=":", label="checkpoint saved")
axes.set(xlabel="step", ylabel="training loss")
axes.legend()
plt.show()

# %%
# How each one splits a weight
# ----------------------------
# ZeRO-3 flattens a weight before it splits it, so a rank's shard can end in the middle of a row.
# FSDP2 gives each rank whole rows.

weight = shardbook.open(run).tensors[WEIGHT]
shapes = [shape for (_, shape), _ in results]  # of each FSDP2 rank's shard
assert sum(box.numel for box in weight.boxes_by_rank[0]) % 16 != 0  # a row has 16 values
assert shapes == [(8, 16), (8, 16)]

by_rows = [((8 * rank, 0), shape) for rank, shape in enumerate(shapes)]
figure = draw(
    Layout("Saved by ZeRO-3", weight.shape, weight.boxes_by_rank),
    Layout("Loaded by FSDP2", weight.shape, by_rows),
    title="The shards of one 16 x 16 attention weight",
)
for axes in figure.axes:
    axes.set(xlabel="column", ylabel="row")
plt.show()
