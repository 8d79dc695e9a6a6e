"""
One flipped bit
===============

If one bit of a weight changes on disk, ``torch.load`` returns the wrong value and raises no error.
This script flips each of the 32 bits of one float32 weight in turn. It measures what each flip does
to the model, and checks that :func:`shardbook.verify` detects it.

``verify`` uses the CRC-32 checksum that ``torch.save`` already stores with each tensor.
:doc:`/guide/verifying` explains what else it checks.
"""

import math
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import shardbook
from shardbook.training import GPTConfig, Trainer

CONFIG = GPTConfig(vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16)
folder = tempfile.TemporaryDirectory()
path = Path(folder.name, "model.ckpt")

# %%
# Train a model and save it with PyTorch
# --------------------------------------
# We train a small GPT, save it with ``torch.save``, and find the byte of the file at which the
# first weight of the output layer starts. The undamaged file passes verification.

trainer = Trainer(CONFIG, lr=1e-2)
trainer.train(60)
healthy_loss = trainer.evaluate()
torch.save({"state_dict": trainer.model.state_dict()}, path)
assert shardbook.verify(path).ok

NAME = "output_layer.weight"
weight = trainer.model.state_dict()[NAME]
original = path.read_bytes()
start = original.index(weight.cpu().numpy().tobytes())
print(f"The validation loss is {healthy_loss:.4f}.")
print(f"{NAME}[0, 0] is {weight[0, 0]:.4f}, at byte {start:,} of {len(original):,}.")

# %%
# Flip each bit of that weight
# ----------------------------
# For each bit, we write a damaged copy of the file, load it with PyTorch, evaluate the model, and
# run ``verify``. PyTorch loads all 32 files, and ``verify`` rejects all 32.

values, losses, reports = [], [], []
for bit in range(32):
    damaged = bytearray(original)
    damaged[start + bit // 8] ^= 1 << bit % 8
    path.write_bytes(damaged)
    state_dict = torch.load(path)["state_dict"]  # raises no error
    trainer.model.load_state_dict(state_dict)
    values.append(state_dict[NAME][0, 0].item())
    losses.append(trainer.evaluate())
    reports.append(shardbook.verify(path))
folder.cleanup()

assert len(set(values)) == 32  # each file gave PyTorch a different wrong value
assert not any(report.ok for report in reports)
print(reports[0].errors[0].removeprefix(f"{folder.name}/"))

# %%
# That is the message for bit 0, which makes the smallest possible change to the weight.
#
# What each flip did
# ------------------
# A float32 has 23 bits of fraction, 8 bits of exponent and a sign bit. Most flips change the loss
# by less than 0.01, which you would not notice in an evaluation. Bit 30, the highest bit of the
# exponent, ruins the model. It multiplies the weight by 2 to the power 128, the forward pass
# overflows, and the loss is no longer a finite number.
#
# The damaged weight itself is finite in all 32 files, so searching the checkpoint for NaN or
# infinity would find none of the flips.

RUINOUS = 30
changes = {bit: abs(loss - healthy_loss) for bit, loss in enumerate(losses) if math.isfinite(loss)}

assert sum(change < 0.01 for change in changes.values()) > 16
assert set(range(32)) - changes.keys() == {RUINOUS}
assert all(math.isfinite(value) for value in values)
print(f"With bit {RUINOUS} flipped, the weight is {values[RUINOUS]:.1e}.")
print(f"The loss is then {losses[RUINOUS]}.")

# %%
# The figure shows the change in loss on a logarithmic scale. Bit 30 has no finite change to plot,
# so a hatched band marks its place.

figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
figure.suptitle("Change in validation loss when one bit of one float32 weight is flipped")
for field, bits in {"fraction": range(23), "exponent": range(23, RUINOUS), "sign": [31]}.items():
    axes.bar(bits, [changes[bit] for bit in bits], label=f"{field} bit")
harmless = [bit for bit, change in changes.items() if change == 0]
axes.plot(harmless, [0] * len(harmless), "x", color="#1f2933", clip_on=False, label="same loss")

axes.axvspan(RUINOUS - 0.4, RUINOUS + 0.4, facecolor="white", edgecolor="#b3261e", hatch="////")
axes.annotate(
    f"bit {RUINOUS} ruins the model: the loss is {'NaN' if math.isnan(losses[RUINOUS]) else 'inf'}",
    (RUINOUS - 0.4, 2),
    xytext=(-24, 0),
    textcoords="offset points",
    ha="right",
    va="center",
    color="#b3261e",
    arrowprops={"arrowstyle": "->", "color": "#b3261e"},
)
axes.set_yscale("symlog", linthresh=1e-7)
axes.set(xlabel="flipped bit (0 is the least significant)", xticks=[0, 5, 10, 15, 20, 25, 30])
axes.set(ylabel="absolute change in loss", xlim=(-1, 32), ylim=(0, 10))
axes.legend(loc="upper left")
plt.show()
