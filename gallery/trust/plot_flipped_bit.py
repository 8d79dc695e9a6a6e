"""
One flipped bit
===============

Flip one bit in a trained model's file, and ``torch.load`` returns it without a word. This script flips each of the 32
bits of one weight in turn, measures what that does to the model, and asks :func:`shardbook.verify` about the same file.

The guide explains where the checksum comes from, in :doc:`/guide/verifying`.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import shardbook
from shardbook.training import GPTConfig, Trainer

folder = tempfile.TemporaryDirectory()
path = Path(folder.name, "model.ckpt")

# %%
# Train a model and save it with PyTorch
# --------------------------------------

trainer = Trainer(GPTConfig(vocab_size=32, hidden_size=32, ffn_hidden_size=64, sequence_length=16), lr=1e-2)
trainer.train(60)
healthy = trainer.evaluate()
torch.save({"state_dict": trainer.model.state_dict()}, path)
original = path.read_bytes()

name, weight = list(trainer.model.state_dict().items())[-1]
start = original.index(weight.cpu().numpy().tobytes())
print(f"The loss is {healthy:.4f}. {name}[0, 0] is {weight[0, 0]:.4f}, at byte {start:,} of {len(original):,}.")

# %%
# Flip each bit of that weight
# ----------------------------

changes, reports = [], []
for bit in range(32):
    damaged = bytearray(original)
    damaged[start + bit // 8] ^= 1 << bit % 8
    path.write_bytes(damaged)
    trainer.model.load_state_dict(torch.load(path)["state_dict"])  # never raises
    changes.append(abs(trainer.evaluate() - healthy))
    reports.append(shardbook.verify(path))
folder.cleanup()

caught = sum(not report.ok for report in reports)
print(f"torch.load accepted all 32 files, and verify refused {caught}. For the lowest bit, it said:")
print(reports[0].errors[0].removeprefix(f"{folder.name}/"))
assert caught == 32

# %%
# What each flip did
# ------------------
# Most flips move the loss too little for any evaluation to notice, and the top bit of the exponent ruins the model.
# All these values are finite, so a search for NaN finds none of them. The CRC finds them all alike.

figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
figure.suptitle("Change in validation loss when one bit of one fp32 weight is flipped")
for field, bits in (("fraction", range(23)), ("exponent", range(23, 31)), ("sign", [31])):
    axes.bar(bits, [min(changes[bit], 100) for bit in bits], label=field)
worst = max(range(32), key=changes.__getitem__)
axes.annotate(f"{changes[worst]:.0e}, off the scale ", (worst - 0.4, 20), ha="right")
axes.set_yscale("symlog", linthresh=1e-7)
axes.set(xlabel="bit", ylabel="change in loss", ylim=(0, 100))
axes.legend(loc="upper left")
plt.show()
