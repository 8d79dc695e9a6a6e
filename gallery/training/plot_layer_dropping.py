"""
Training with and without layer dropping
========================================

Progressive layer dropping saves work by skipping transformer layers at random during training: none
at first, and more as training goes on. This script trains two copies of an eight-layer GPT on the
same data, one with layer dropping and one without, and compares their loss and their cost.

:doc:`/guide/layer-dropping` explains the method, and has a longer benchmark.
"""

import time

import matplotlib.pyplot as plt
import numpy as np

import shardbook
from shardbook.training import GPTConfig, Trainer

CONFIG = GPTConfig(
    num_layers=8, vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16
)
STEPS, WINDOW = 80, 10

# %%
# Train both
# ----------
# In a :class:`~shardbook.ProgressiveLayerDrop` schedule, ``theta`` sets how much is dropped in the
# end, and ``gamma`` sets how soon that level is reached. With ``theta=0.5``, the chance of skipping
# a layer ends at 0 for the first layer, and at nearly a half for the last.
#
# A forward hook counts the layers that really run in each training step. The two models take their
# steps in turn, and the clock counts CPU time, to limit the effect of other work on the machine.


def compare():
    schedule = shardbook.ProgressiveLayerDrop(theta=0.5, gamma=0.05)
    trainers = {"no dropping": Trainer(CONFIG), "dropping": Trainer(CONFIG, layer_drop=schedule)}
    losses, layers_run, seconds = ({name: [] for name in trainers} for _ in range(3))

    calls = []
    for trainer in trainers.values():
        for layer in trainer.model.decoder.layers:
            layer.mlp.register_forward_hook(lambda module, *_: calls.append(module))

    for step in range(1, STEPS + 1):
        for name, trainer in trainers.items():
            calls.clear()
            started = time.process_time()
            trainer.train(1)
            seconds[name].append(time.process_time() - started)
            layers_run[name].append(len(calls))
            if step % WINDOW == 0:
                calls.clear()
                losses[name].append(trainer.evaluate())
                assert len(calls) == CONFIG.num_layers  # validation never skips a layer
    return losses, layers_run, seconds


losses, layers_run, seconds = shardbook.launch(compare, 1)[0]

second_half = slice(STEPS // 2, None)
skipped = 1 - np.mean(layers_run["dropping"][second_half]) / CONFIG.num_layers
cost = sum(seconds["dropping"][second_half]) / sum(seconds["no dropping"][second_half])
print(f"In the second half of training, {skipped:.0%} of the layers were skipped,")
print(f"and a step took {cost:.0%} of the CPU time of a step without dropping.")

# %%
# Loss and time
# -------------
# The model with dropping runs all eight layers in its first step, and skips between a fifth and a
# quarter of them in the second half of training. Its validation loss stays within 0.1 of the other
# model's. The times are measurements from the machine that built this page, and vary between runs.

assert layers_run["no dropping"] == [8] * STEPS and layers_run["dropping"][0] == 8
assert 0.2 < skipped < 0.25
assert np.allclose(losses["dropping"], losses["no dropping"], rtol=0, atol=0.1)

figure, (quality, work, clock) = plt.subplots(1, 3, figsize=(9, 3.4), layout="constrained")
figure.suptitle("Validation loss and cost of a step, with and without layer dropping")
steps = range(WINDOW, STEPS + 1, WINDOW)
for name, colour in zip(losses, ["#1f2933", "#d55e00"], strict=True):
    mean_layers = np.reshape(layers_run[name], (-1, WINDOW)).mean(axis=1)
    median_ms = 1000 * np.median(np.reshape(seconds[name], (-1, WINDOW)), axis=1)
    quality.plot(steps, losses[name], "o-", color=colour, label=name)
    work.plot(steps, mean_layers, "o-", color=colour)
    clock.plot(steps, median_ms, "o-", color=colour)
quality.set(xlabel="step", ylabel="validation loss")
work.set(xlabel="step", ylabel=f"layers run (mean of {WINDOW} steps)", ylim=(0, 9))
clock.set(xlabel="step", ylabel=f"CPU ms (median of {WINDOW} steps)")
clock.set_ylim(0, 1.1 * clock.get_ylim()[1])
figure.legend(loc="outside lower center", ncols=2, frameon=False)
plt.show()

# %%
# A model this small, on a toy task, only shows the mechanism. It says nothing about what layer
# dropping does to the quality of a large model.
