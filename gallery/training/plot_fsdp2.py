"""
Save and resume an FSDP2 run
============================

Three ranks train a small GPT with FSDP2, PyTorch's fully sharded data parallelism, and save it half
way. Two ranks then resume from that checkpoint, and get the same losses as the run that never
stopped.

FSDP2 keeps weights and optimizer state as DTensors, which already know how they are sharded. So you
can pass them straight to :func:`~shardbook.dist_checkpointing.save` and
:func:`~shardbook.dist_checkpointing.load`. For a model that your own code splits among the ranks,
see :doc:`/guide/integrating`.
"""

import tempfile

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import shardbook
from shardbook import dist_checkpointing
from shardbook.drawing import Layout, draw_on
from shardbook.training import GPT, GPTConfig, ToyLanguage

CONFIG = GPTConfig(vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16)
DATA = ToyLanguage(CONFIG.vocab_size, CONFIG.sequence_length)
BATCH, HALF = 12, 8  # samples in each step, and steps in each half of the run
folder = tempfile.TemporaryDirectory()
path = f"{folder.name}/half_way"

# %%
# An ordinary FSDP2 training loop
# -------------------------------
# Nothing in these two functions is about checkpoints. The ranks divide each batch of 12 samples
# among themselves, so a step sees the same data whatever the number of ranks.


def build():
    model = GPT(CONFIG).to(shardbook.device())
    mesh = init_device_mesh(shardbook.device().type, (dist.get_world_size(),))
    for module in (*model.decoder.layers, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def train(model, optimizer, first_step):
    share, losses = BATCH // dist.get_world_size(), []
    for step in range(first_step, first_step + HALF):
        batch = DATA.batch(step * BATCH + dist.get_rank() * share, share)
        tokens, targets = (part.to(shardbook.device()) for part in batch)
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / dist.get_world_size())
    return losses


# %%
# Save on three ranks, resume on two
# ----------------------------------
# Both runs get their state dict from PyTorch's ``get_state_dict``, which lists the optimizer's
# state under the names of the weights. For a new optimizer it also creates that state, so that
# ``load`` has tensors to fill. Each rank returns its losses, and the number of rows of the
# embedding that it holds.


def state_of(model, optimizer):
    weights, optimizer_state = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": optimizer_state}


def embedding_rows(model, optimizer):
    weight = model.embedding.word_embeddings.weight
    assert optimizer.state[weight]["exp_avg"].to_local().shape == weight.to_local().shape
    return len(weight.to_local())


def first_run():
    model, optimizer = build()
    losses = train(model, optimizer, 0)
    dist_checkpointing.save({**state_of(model, optimizer), "step": HALF}, path)
    return losses + train(model, optimizer, HALF), embedding_rows(model, optimizer)


def second_run():
    model, optimizer = build()
    state = dist_checkpointing.load(state_of(model, optimizer), path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return train(model, optimizer, state["step"]), embedding_rows(model, optimizer)


(uninterrupted, *_), rows_saved = zip(*shardbook.launch(first_run, 3), strict=True)
(resumed, *_), rows_loaded = zip(*shardbook.launch(second_run, 2), strict=True)
folder.cleanup()

torch.testing.assert_close(resumed, uninterrupted[HALF:], rtol=0, atol=1e-4)
print(f"last loss: {uninterrupted[-1]:.4f} uninterrupted, {resumed[-1]:.4f} resumed")

# %%
# The shards and the losses
# -------------------------
# FSDP2 splits every weight by rows, and splits Adam's state in the same way. The embedding has 32
# rows, which three ranks cannot share equally, so the last rank saved a smaller shard. On the
# right, the losses of the resumed run lie on the curve of the uninterrupted run.

assert rows_saved == (11, 11, 10) and rows_loaded == (16, 16)

figure, (saved, loaded, curves) = plt.subplots(
    1, 3, figsize=(9, 3.2), width_ratios=[1, 1, 2], layout="constrained"
)
figure.suptitle("An FSDP2 run saved on three ranks and resumed on two")
for axes, when, rows in [(saved, "saved", rows_saved), (loaded, "loaded", rows_loaded)]:
    width = CONFIG.hidden_size
    boxes = [((sum(rows[:rank]), 0), (count, width)) for rank, count in enumerate(rows)]
    draw_on(axes, Layout(f"The embedding, as {when}", (CONFIG.vocab_size, width), boxes))
    axes.set(xlabel="column", ylabel="row")
curves.plot(range(1, 2 * HALF + 1), uninterrupted, color="#1f2933", label="3 ranks, uninterrupted")
curves.plot(range(HALF + 1, 2 * HALF + 1), resumed, "o", mfc="none", ms=8, label="2 ranks, resumed")
curves.set(xlabel="step", ylabel="training loss", xticks=range(2, 2 * HALF + 1, 2))
curves.legend()
plt.show()
