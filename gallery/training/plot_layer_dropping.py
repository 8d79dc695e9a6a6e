"""
Training with and without layer dropping
========================================

Two copies of an eight-layer GPT see the same data. One follows a :class:`~shardbook.ProgressiveLayerDrop` schedule,
and its steps get cheaper as theta falls. :doc:`/guide/layer-dropping` explains the method, and has a longer benchmark.
"""

import time

import matplotlib.pyplot as plt
import numpy as np

import shardbook
from shardbook.training import GPTConfig, Trainer

CONFIG = GPTConfig(num_layers=8, vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16)
STEPS, WINDOW = 80, 10

# %%
# Train both
# ----------
# The two take their steps in turn, and the clock counts CPU time, so that other work on the machine matters little.
# Validation always runs all eight blocks.


def compare():
    schedule = shardbook.ProgressiveLayerDrop(theta=0.5, gamma=0.05)
    trainers = {"all blocks": Trainer(CONFIG), "layer dropping": Trainer(CONFIG, layer_drop=schedule)}
    seconds, losses = {name: [] for name in trainers}, {name: [] for name in trainers}
    dropped = []
    for step in range(1, STEPS + 1):
        for name, trainer in trainers.items():
            started = time.process_time()
            trainer.train(1)
            seconds[name].append(time.process_time() - started)
            if step % WINDOW == 0:
                losses[name].append(trainer.evaluate())
        dropped.append([not schedule.keeps(layer, CONFIG.num_layers) for layer in range(CONFIG.num_layers)])
    return seconds, losses, dropped


seconds, losses, dropped = shardbook.launch(compare, 1)[0]
plain, dropping = (sum(times[STEPS // 2 :]) for times in seconds.values())
print(f"In the second half, {np.mean(dropped[STEPS // 2 :]):.0%} of the blocks were dropped,")
print(f"and a step took {dropping / plain:.0%} of the time.")

# %%
# Loss and time
# -------------
# A model this small, on a toy task, shows the mechanism. It says nothing about the quality of a large model.

figure, (quality, cost) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
figure.suptitle("Validation loss and time per step, with and without layer dropping")
steps = range(WINDOW, STEPS + 1, WINDOW)
for name, colour in zip(seconds, ["#1f2933", "#d55e00"], strict=True):
    quality.plot(steps, losses[name], "o-", color=colour, label=name)
    cost.plot(steps, 1000 * np.median(np.reshape(seconds[name], (-1, WINDOW)), axis=1), "o-", color=colour)
quality.set(xlabel="step", ylabel="validation loss")
quality.legend()
cost.set(xlabel="step", ylabel=f"CPU ms per step (median of {WINDOW})", ylim=(0, 1.15 * cost.get_ylim()[1]))
plt.show()
