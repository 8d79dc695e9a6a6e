"""
Resume training on another layout
=================================

A small GPT trains on eight ranks, and saves a checkpoint half way. Two other jobs, which divide the
work among their ranks differently, resume from that checkpoint. Both get the same losses as the run
that never stopped.

They can do so only if the weights, Adam's state and the position in the data are all restored.
:doc:`/guide/optimizers` and :doc:`/guide/integrating` explain how those are saved.
"""

import tempfile

import matplotlib.pyplot as plt
import numpy as np

import shardbook
from shardbook.training import GPTConfig, Trainer

CONFIG = GPTConfig(vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16)
HALF = 15  # steps in each half of the run
folder = tempfile.TemporaryDirectory()
path = f"{folder.name}/half_way"

# %%
# The run that never stops
# ------------------------
# A job's *layout* is its combination of tensor parallelism (TP), which splits each large weight,
# pipeline parallelism (PP), which divides the layers, and data parallelism (DP), which divides each
# batch. This run has the layout TP2 x PP2 x DP2. It saves after 15 steps, and trains for 15 more.


def train():
    trainer = Trainer(CONFIG, tp=2, pp=2, lr=1e-2)  # the remaining factor of 2 becomes DP
    losses = trainer.train(HALF)
    trainer.save(path)
    return losses + trainer.train(HALF)


uninterrupted = np.array(shardbook.launch(train, 8)[0])

# %%
# Resume on two other layouts
# ---------------------------
# One job resumes on three data-parallel ranks, and the other on four tensor-parallel ranks. The
# checkpoint is not converted first: each rank describes the shards that it needs, and reads them.


def resume(tp):
    trainer = Trainer(CONFIG, tp=tp)
    trainer.load(path)
    return str(trainer.layout), trainer.train(HALF)


on_three = shardbook.launch(lambda: resume(tp=1), 3)[0]
on_four = shardbook.launch(lambda: resume(tp=4), 4)[0]
resumed = dict([on_three, on_four])
assert list(resumed) == ["TP1 x PP1 x DP3", "TP4 x PP1 x DP1"]

for layout, losses in resumed.items():
    gap = np.abs(losses - uninterrupted[HALF:]).max()
    print(f"{layout}: the loss differs from the uninterrupted run's by at most {gap:.0e}")
    assert gap < 1e-4

# %%
# Differences this small are rounding errors. Another layout adds up the same numbers in another
# order.
#
# Resume without the optimizer's state
# ------------------------------------
# For comparison, we resume with the right weights and the right data, but clear Adam's state. The
# first loss is still right, because it is computed before the first update. The later losses are
# not.


def resume_without_adam():
    trainer = Trainer(CONFIG)
    trainer.load(path)
    trainer.optimizer.reset()
    return trainer.train(HALF)


losses = resumed["without Adam's state"] = shardbook.launch(resume_without_adam, 1)[0]
folder.cleanup()

gap = np.abs(losses - uninterrupted[HALF:])
print(f"without Adam's state: the loss differs by up to {gap.max():.2f}")
assert gap[0] < 1e-4 and gap.max() > 0.01

# %%
# The curves
# ----------
# In the left panel, the run without Adam's state looks like a healthy run. The right panel plots
# each run's distance from the uninterrupted run on a logarithmic scale, and there the mistake is
# plain.

figure, (curves, gaps) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
figure.suptitle("Loss after resuming on other layouts, against the uninterrupted run")
steps = np.arange(1, 2 * HALF + 1)
curves.plot(steps, uninterrupted, color="#1f2933", label="TP2 x PP2 x DP2, uninterrupted")
curves.axvline(HALF + 0.5, color="grey", linestyle=":", label="checkpoint saved")
styles = [
    {"marker": "o", "ls": "", "mfc": "none", "ms": 8},
    {"marker": "x", "ls": ""},
    {"ls": "--"},
]
for (label, losses), style in zip(resumed.items(), styles, strict=True):
    curves.plot(steps[HALF:], losses, label=f"resumed, {label}", **style)
    gaps.plot(steps[HALF:], np.abs(losses - uninterrupted[HALF:]), **style)
curves.set(xlabel="step", ylabel="training loss")
gaps.set_yscale("symlog", linthresh=1e-7)
gaps.set(xlabel="step", ylabel="absolute difference in loss", ylim=(-5e-8, 1))
figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
plt.show()
