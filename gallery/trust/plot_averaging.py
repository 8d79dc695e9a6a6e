"""
Average a run's last checkpoints
================================

A small GPT trains at a constant learning rate, so its weights never settle. The mean of its last few checkpoints has a
lower validation loss than any one of them, until the window reaches back to weights that had much left to learn.

The guide explains the command, in :doc:`/guide/averaging`.
"""

import tempfile

import matplotlib.pyplot as plt

import shardbook
from shardbook.training import GPTConfig, Trainer

CONFIG = GPTConfig(vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16)
SAVES, STEPS_BETWEEN, VALIDATION_SAMPLES = 16, 15, 256
folder = tempfile.TemporaryDirectory()
run = f"{folder.name}/run"

# %%
# Train, and save as you go
# -------------------------

trainer = Trainer(CONFIG, lr=1e-2)
single = {}
for _ in range(SAVES):
    trainer.train(STEPS_BETWEEN)
    trainer.save(f"{run}/step_{trainer.step}")
    single[trainer.step] = trainer.evaluate(VALIDATION_SAMPLES)
print(f"last checkpoint: {single[trainer.step]:.3f}, best checkpoint: {min(single.values()):.3f}")

# %%
# Average the last few
# --------------------
# Each average is written as a checkpoint, and loaded back into the model. With ``decay``, older checkpoints count less.


def loss_of_average(**options):
    report = shardbook.average(checkpoint_dir=run, name_prefix="gpt", no_optimizer=True, overwrite=True, **options)
    trainer.load_weights(report.output)
    return trainer.evaluate(VALIDATION_SAMPLES)


windows = [1, 2, 4, 8, 12, 16]
equal = [loss_of_average(last=window) for window in windows]
decayed = [loss_of_average(last=window, decay=0.7) for window in windows]
folder.cleanup()

for window, *losses in zip(windows, equal, decayed, strict=True):
    print("last {:2}: {:.3f} with equal weights, {:.3f} with decay".format(window, *losses))
assert min(equal) < min(single.values())

# %%
# The losses
# ----------
# This is one seed of a toy task. How much a real model gains depends on its learning rate: one that has decayed to
# nearly zero leaves little jitter to average away. Choose the window on validation data, and report on other data.

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
figure.suptitle("Validation loss of single checkpoints, and of averages of the last few")
left.plot(list(single), list(single.values()), "o-", color="#1f2933")
left.set(xlabel="step", ylabel="validation loss", ylim=(min(equal + decayed) - 0.03, equal[0] + 0.3))
right.plot(windows, equal, "o-", label="equal weights")
right.plot(windows, decayed, "s-", label="decay 0.7")
right.axhline(min(single.values()), color="#1f2933", linestyle=":", label="best single checkpoint")
right.set(xlabel="checkpoints averaged", xticks=windows)
right.legend()
plt.show()
