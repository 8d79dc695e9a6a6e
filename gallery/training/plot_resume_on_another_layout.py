"""
Resume training on another layout
=================================

A small GPT trains on eight ranks, at TP2 x PP2 x DP2, and saves half way. Three ranks of data parallelism and four of
tensor parallelism each pick the run up from there. If the weights, Adam's state and the position in the data all
survive, their losses lie on the curve of the run that never stopped.

The guide explains how, in :doc:`/guide/optimizers` and :doc:`/guide/integrating`.
"""

import tempfile

import matplotlib.pyplot as plt
import numpy as np

import shardbook
from shardbook.training import GPTConfig, Trainer

CONFIG = GPTConfig(vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16)
HALF = 15
folder = tempfile.TemporaryDirectory()
path = f"{folder.name}/half_way"

# %%
# The run that never stops
# ------------------------


def train():
    trainer = Trainer(CONFIG, tp=2, pp=2, lr=1e-2)
    losses = trainer.train(HALF)
    trainer.save(path)
    return losses + trainer.train(HALF)


uninterrupted = np.array(shardbook.launch(train, 8)[0])

# %%
# Two that resume it
# ------------------
# Nothing is converted. Each rank describes the shards it wants, and reads them.


def resume(tp):
    trainer = Trainer(CONFIG, tp=tp)
    trainer.load(path)
    return str(trainer.layout), trainer.train(HALF)


on_three = shardbook.launch(lambda: resume(tp=1), 3)[0]
on_four = shardbook.launch(lambda: resume(tp=4), 4)[0]
resumed = dict([on_three, on_four])
for layout, losses in resumed.items():
    gap = np.abs(losses - uninterrupted[HALF:]).max()
    print(f"{layout}: the loss differs by at most {gap:.0e}")
    assert gap < 1e-4

# %%
# One that forgets the optimizer
# ------------------------------
# For comparison, resume with the right weights and the right data, but with Adam's state cleared.


def forget():
    trainer = Trainer(CONFIG)
    trainer.load(path)
    trainer.optimizer.reset()
    return trainer.train(HALF)


resumed["without Adam's state"] = shardbook.launch(forget, 1)[0]
folder.cleanup()

# %%
# The curves
# ----------
# What separates the resumed runs from the original is rounding: another layout adds the same numbers in another order.
# The run without Adam's state looks healthy on the left, yet it is a different run.

figure, (curves, gaps) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
figure.suptitle("Loss after resuming on other layouts, against the uninterrupted run")
steps = np.arange(1, 2 * HALF + 1)
curves.plot(steps, uninterrupted, color="#1f2933", label="TP2 x PP2 x DP2, uninterrupted")
styles = [{"marker": "o", "ls": "", "mfc": "none", "ms": 8}, {"marker": "x", "ls": ""}, {"ls": "--"}]
for (label, losses), style in zip(resumed.items(), styles, strict=True):
    curves.plot(steps[HALF:], losses, label=label, **style)
    gaps.plot(steps[HALF:], np.abs(losses - uninterrupted[HALF:]), **style)
curves.axvline(HALF + 0.5, color="grey", linestyle=":", label="checkpoint")
curves.set(xlabel="step", ylabel="training loss")
curves.legend(fontsize=8)
gaps.set_yscale("symlog", linthresh=1e-7)
gaps.set(xlabel="step", ylabel="difference in loss", ylim=(-5e-8, 1))
plt.show()
