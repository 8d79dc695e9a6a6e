"""
Size against error for each quantization
========================================

A small GPT is trained, and quantized with each algorithm. What does each save, and what does it cost?
:doc:`/guide/quantized` explains the algorithms, and has figures for a real language model.
"""

import json
import tempfile
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import shardbook
from shardbook.training import GPTConfig, Trainer

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)

# %%
# A model and two texts
# ---------------------
# The toy language has no tokenizer, so its texts are lines of token ids. One calibrates, and the other measures.

trainer = Trainer(GPTConfig(), lr=1e-2)
trainer.train(100)
trainer.save(folder / "trained")

for name, validation in (("calibration", False), ("held_out", True)):
    tokens, _ = trainer.data.batch(0, 64, validation)
    (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in tokens.tolist()))

# %%
# Quantize and measure
# --------------------
# Each algorithm runs with both kinds of rounding, straight from the distributed checkpoint.

SETTINGS = {
    "int8_wo": {"algorithm": "int8_wo"},
    "int8_sq": {"algorithm": "int8_sq"},
    "fp8": {"algorithm": "fp8"},
    "int4_awq, groups of 16": {"algorithm": "int4_awq", "group_size": 16},
    "int4_awq, groups of 64": {"algorithm": "int4_awq", "group_size": 64},
}


def measure(**options):
    """The layers' size in KiB, their mean output error in percent, and the ratio of perplexities."""
    source, output = folder / "trained", folder / "model.qnemo"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no tokenizer")
        report = shardbook.quantize(source, output, calibration=folder / "calibration.jsonl", overwrite=True, **options)
    size = sum(layer.bytes for layer in report.layers) / 1024
    error = 100 * np.mean([list(layer.output_errors.values()) for layer in report.layers])
    return size, error, shardbook.perplexity(output, text=folder / "held_out.jsonl", baseline=source).ratio


results = {}
print(f"{'':24}{'rounding':13}  KiB  output error  perplexity ratio")
for name, options in SETTINGS.items():
    for rounding in ("nearest", "compensated"):
        size, error, ratio = results[name, rounding] = measure(rounding=rounding, **options)
        print(f"{name:24}{rounding:13}{size:5.1f}{error:13.2f}%{ratio:18.4f}")
    assert results[name, "compensated"][1] < results[name, "nearest"][1]
scratch.cleanup()

# %%
# The trade
# ---------
# The three 8-bit kinds have nearly the same size. ``int8_wo`` is the most exact, because it leaves its inputs alone.
# Smaller INT4 groups buy accuracy with more steps, each a float32. Compensated rounding costs no bytes at all.
#
# A model this small has no very loud channels, which flatters ``int8_sq``, and its perplexity hardly moves.

figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
figure.suptitle("Size against output error for each quantization of the small GPT")
for name in SETTINGS:
    (size, nearest, _), (_, compensated, _) = results[name, "nearest"], results[name, "compensated"]
    axes.plot([size, size], [nearest, compensated], color="#9aa5b1", zorder=1)
    hollow = axes.scatter(size, nearest, facecolor="white", edgecolor="#1f2933")
    filled = axes.scatter(size, compensated, color="#1f2933")
    axes.annotate(name, (size, compensated), xytext=(8, -3), textcoords="offset points")
axes.set(xlabel="size of the decoder layers (KiB)", ylabel="mean output error of a linear layer (%)", yscale="log")
axes.set_xlim(0.9 * axes.get_xlim()[0], 1.1 * axes.get_xlim()[1])
axes.set_yticks([0.1, 0.3, 1, 3], ["0.1", "0.3", "1", "3"])
axes.legend([hollow, filled], ["nearest rounding", "compensated rounding"], loc="lower left")
plt.show()
