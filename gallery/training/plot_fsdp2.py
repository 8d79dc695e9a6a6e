"""
Save and resume an FSDP2 run
============================

FSDP2 keeps weights and optimizer state as DTensors, which :func:`~shardbook.dist_checkpointing.save` and
:func:`~shardbook.dist_checkpointing.load` take as they are. Here three ranks save a run and two resume it.
See :doc:`/guide/integrating` for models that are split by hand.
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
BATCH, HALF = 12, 8
folder = tempfile.TemporaryDirectory()
path = f"{folder.name}/half_way"

# %%
# An ordinary FSDP2 training loop
# -------------------------------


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
# PyTorch's ``get_state_dict`` names each moment after its weight, and creates the moments of a new optimizer so that
# there is something to load into.


def describe(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def embedding_rows(model):
    return len(model.embedding.word_embeddings.weight.to_local())


def first_run():
    model, optimizer = build()
    losses = train(model, optimizer, 0)
    dist_checkpointing.save({**describe(model, optimizer), "step": HALF}, path)
    return losses + train(model, optimizer, HALF), embedding_rows(model)


def second_run():
    model, optimizer = build()
    state = dist_checkpointing.load(describe(model, optimizer), path)
    weights, moments = state["model"], state["optimizer"]
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return train(model, optimizer, state["step"]), embedding_rows(model)


(uninterrupted, *_), rows_saved = zip(*shardbook.launch(first_run, 3), strict=True)
(resumed, *_), rows_loaded = zip(*shardbook.launch(second_run, 2), strict=True)
folder.cleanup()

torch.testing.assert_close(resumed, uninterrupted[HALF:], rtol=0, atol=1e-4)
print(f"last loss: {uninterrupted[-1]:.4f} uninterrupted, {resumed[-1]:.4f} resumed")

# %%
# What moved
# ----------
# FSDP2 cuts every weight by rows, unevenly when the ranks do not divide them. The moments are cut the same way.

figure, (saved, loaded, curves) = plt.subplots(1, 3, figsize=(9, 3.2), width_ratios=[1, 1, 2], layout="constrained")
figure.suptitle("An FSDP2 run saved on three ranks and resumed on two")
for axes, title, rows in [(saved, "Embedding, saved", rows_saved), (loaded, "Embedding, loaded", rows_loaded)]:
    boxes = [((sum(rows[:rank]), 0), (count, CONFIG.hidden_size)) for rank, count in enumerate(rows)]
    draw_on(axes, Layout(title, (CONFIG.vocab_size, CONFIG.hidden_size), boxes))
curves.plot(range(1, 2 * HALF + 1), uninterrupted, color="#1f2933", label="3 ranks, uninterrupted")
curves.plot(range(HALF + 1, 2 * HALF + 1), resumed, "o", mfc="none", ms=8, label="2 ranks, resumed")
curves.set(xlabel="step", ylabel="training loss")
curves.legend()
plt.show()
