"""
Average a run's last checkpoints
================================

At a constant learning rate, a model's weights keep jittering from step to step, and averaging
several checkpoints cancels some of that noise. This script trains a small GPT, and shows that the
mean of its last few checkpoints has a lower validation loss than any single checkpoint.

:doc:`/guide/averaging` explains the command and its options.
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
# We save a checkpoint every 15 steps, and record the validation loss of each.

trainer = Trainer(CONFIG, lr=1e-2)
single = {}
for _ in range(SAVES):
    trainer.train(STEPS_BETWEEN)
    trainer.save(f"{run}/step_{trainer.step}")
    single[trainer.step] = trainer.evaluate(VALIDATION_SAMPLES)

best_single = min(single.values())
print(f"validation loss of the last checkpoint: {single[trainer.step]:.3f}")
print(f"validation loss of the best checkpoint: {best_single:.3f}")

# %%
# Average the last few
# --------------------
# :func:`shardbook.average` writes the mean of the ``last`` checkpoints as a new checkpoint, which
# we load and evaluate. By default all of them count equally. With ``decay=0.7``, each counts 0.7
# times as much as the checkpoint after it.


def loss_of_average(**options):
    report = shardbook.average(
        checkpoint_dir=run, name_prefix="gpt", no_optimizer=True, overwrite=True, **options
    )
    trainer.load_weights(report.output)
    return trainer.evaluate(VALIDATION_SAMPLES)


counts = [1, 2, 4, 8, 12, 16]
equal = {count: loss_of_average(last=count) for count in counts}
decayed = {count: loss_of_average(last=count, decay=0.7) for count in counts}
folder.cleanup()

print("checkpoints  loss, equal weights  loss, decay 0.7")
for count in counts:
    print(f"{count:11}{equal[count]:21.3f}{decayed[count]:17.3f}")

# %%
# The averages of the last 4 and the last 8 both beat the best single checkpoint. Averaging all 16
# is worse than averaging 8, because the earliest checkpoints still had much to learn. Decay limits
# that harm by giving them little weight.

assert max(equal[4], equal[8]) < best_single
assert equal[16] > equal[8]
assert decayed[16] < equal[16]

# %%
# The losses
# ----------
# The two panels share their vertical axis, and the dotted line marks the best single checkpoint.

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
figure.suptitle("Validation loss of single checkpoints, and of averages of the last few")
left.plot(list(single), list(single.values()), "o-", color="#1f2933")
left.set(title="Single checkpoints", xlabel="training step", ylabel="validation loss")
right.plot(counts, list(equal.values()), "o-", label="equal weights")
right.plot(counts, list(decayed.values()), "s-", label="decay 0.7")
right.set(title="Averages", xlabel="number of checkpoints averaged", xticks=counts)
for axes in (left, right):
    axes.axhline(best_single, color="#1f2933", linestyle=":", label="best single checkpoint")
right.legend()
plt.show()

# %%
# This is one seed of a toy task. How much a real model gains depends on its learning rate: a rate
# that has decayed to nearly zero leaves little noise to average away. Choose the number of
# checkpoints on validation data, and report the result on other data.
