"""
From ZeRO-3 on three ranks to FSDP2 on two
==========================================

DeepSpeed 0.20.3 trained the small GPT with ZeRO stage 3 on three ranks, saved at step 15, and went on to step 30.
Here two ranks resume from that checkpoint under FSDP2, with no DeepSpeed installed, and follow the same curve.
:doc:`/guide/zero` explains the files.
"""

import json
import tempfile

import matplotlib.pyplot as plt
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
CONFIG = GPTConfig(**about["sizes"])
DATA = ToyLanguage(CONFIG.vocab_size, CONFIG.sequence_length)
BATCH, LAST_STEP = 12, len(about["losses"])

# %%
# Convert once
# ------------
# :func:`shardbook.convert` keeps the weights under their ``state_dict`` names, and the moments under
# ``optimizer.state.<kind>.<weight>``. The result does not depend on the number of ranks.

folder = tempfile.TemporaryDirectory()
path = f"{folder.name}/converted"
shardbook.convert(run, path, to="torch_dist")
print(shardbook.open(run).details["layout"])

# %%
# Resume under FSDP2
# ------------------
# The common state has DeepSpeed's parameter groups, with names in place of flat buffers, and Adam's step count.

WEIGHT = "decoder.layers.0.self_attention.linear_proj.weight"


def resume(with_moments):
    model = GPT(CONFIG).to(shardbook.device())
    mesh = init_device_mesh(shardbook.device().type, (dist.get_world_size(),))
    for module in (*model.decoder.layers, model):
        fully_shard(module, mesh=mesh)
    weights = dict(model.named_parameters())

    common = dist_checkpointing.load_common_state_dict(path)
    groups = common["optimizer"]["param_groups"]
    optimizer = torch.optim.AdamW([group | {"params": [weights[name] for name in group["params"]]} for group in groups])

    wanted = model.state_dict()
    for group in groups if with_moments else []:
        for name in group["params"]:
            state = optimizer.state[weights[name]]
            state["step"] = torch.tensor(float(group["step"]))
            for kind in ("exp_avg", "exp_avg_sq"):
                state[kind] = wanted[f"optimizer.state.{kind}.{name}"] = torch.zeros_like(weights[name])
    dist_checkpointing.load(wanted, path)  # fills the DTensors in place

    share, losses = BATCH // dist.get_world_size(), []
    for step in range(common["global_steps"], LAST_STEP):
        batch = DATA.batch(step * BATCH + dist.get_rank() * share, share)
        tokens, targets = (part.to(shardbook.device()) for part in batch)
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # as DeepSpeed does by default
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / dist.get_world_size())
    return losses, len(weights[WEIGHT].to_local())


def resume_both_ways():
    return resume(with_moments=True), resume(with_moments=False)


results = shardbook.launch(resume_both_ways, 2)
(resumed, _), (weights_only, _) = results[0]
folder.cleanup()

deepspeed = about["losses"]
steps = range(LAST_STEP - len(resumed) + 1, LAST_STEP + 1)
errors = {
    name: (torch.tensor(losses) - torch.tensor(deepspeed[-len(losses) :])).abs()
    for name, losses in [("weights and moments", resumed), ("weights only", weights_only)]
}
assert errors["weights and moments"].max() < 1e-4
for name, error in errors.items():
    print(f"{name}: the loss is at most {error.max():.1e} from DeepSpeed's")

# %%
# The same run
# ------------
# With the moments, the loss is DeepSpeed's to rounding. With the weights alone, which is all that ``zero_to_fp32``
# gives, Adam starts afresh and the run takes another path.

figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
axes.set(title="ZeRO-3 on three ranks, resumed under FSDP2 on two", xlabel="step", ylabel="training loss")
axes.plot(range(1, LAST_STEP + 1), deepspeed, color="#1f2933", label="DeepSpeed, uninterrupted")
axes.plot(steps, resumed, "o", mfc="none", ms=8, label="FSDP2, weights and moments")
axes.plot(steps, weights_only, "x:", label="FSDP2, weights only")
axes.axvline(steps[0] - 0.5, color="grey", linewidth=0.8)
axes.legend()
plt.show()

# %%
# What moved
# ----------
# ZeRO-3 cuts the flattened weight, so a rank's piece may end in the middle of a row. FSDP2 cuts between rows.

weight = shardbook.open(run).tensors[WEIGHT]
rows = [count for (_, count), _ in results]
by_rows = [((sum(rows[:rank]), 0), (count, weight.shape[1])) for rank, count in enumerate(rows)]
draw(
    Layout("Saved by ZeRO-3", weight.shape, weight.boxes_by_rank),
    Layout("Loaded by FSDP2", weight.shape, by_rows),
    title="An attention output weight, before and after",
)
plt.show()
