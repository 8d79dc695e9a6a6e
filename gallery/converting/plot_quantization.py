"""
Size against error for each quantization
========================================

Quantization makes a model smaller by storing its weights in 8 or 4 bits, at the cost of some
error. This script trains a small GPT, quantizes it with each of Shardbook's four algorithms, and
plots the size against the error.

:doc:`/guide/quantized` explains the algorithms, and has measurements on a real language model.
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
# The quantizer runs the model on a *calibration* text, to choose the scales that map weights to
# low-bit values. We measure perplexity on a second, held-out text. The model learns a toy language
# that has no tokenizer, so both texts are written as lines of token ids.

trainer = Trainer(GPTConfig(), lr=1e-2)
trainer.train(100)
trainer.save(folder / "trained")

calibration, held_out = folder / "calibration.jsonl", folder / "held_out.jsonl"
for file, validation in ((calibration, False), (held_out, True)):
    tokens, _ = trainer.data.batch(0, 64, validation)
    file.write_text("\n".join(json.dumps({"input_ids": row}) for row in tokens.tolist()))

# %%
# Quantize and measure
# --------------------
# :func:`shardbook.quantize` reads the training checkpoint directly. These are the algorithms:
#
# - ``int8_wo`` rounds only the weights, to 8-bit integers.
# - ``int8_sq`` (SmoothQuant) rounds the weights and each layer's inputs to 8-bit integers.
# - ``fp8`` rounds the weights and each layer's inputs to 8-bit floats.
# - ``int4_awq`` rounds the weights to 4-bit integers, with one scale for each group of weights.
#
# We run each with both kinds of rounding. *Nearest* rounds every weight on its own. *Compensated*
# adjusts the weights that are not yet rounded to cancel the error so far, as GPTQ does.
#
# The *output error* is the relative error of a linear layer's output on the calibration text,
# averaged over the linear layers. The *perplexity ratio* compares the quantized model with the
# original, so 1 means that nothing was lost.

SETTINGS = {
    "int8_wo": {"algorithm": "int8_wo"},
    "int8_sq": {"algorithm": "int8_sq"},
    "fp8": {"algorithm": "fp8"},
    "int4_awq, groups of 16": {"algorithm": "int4_awq", "group_size": 16},
    "int4_awq, groups of 64": {"algorithm": "int4_awq", "group_size": 64},
}


def measure(**options):
    """The decoder layers' size in KiB, their output error in percent, and the perplexity ratio."""
    source, output = folder / "trained", folder / "model.qnemo"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no tokenizer")
        report = shardbook.quantize(
            source, output, calibration=calibration, overwrite=True, **options
        )
    size = sum(layer.bytes for layer in report.layers) / 1024
    error = 100 * np.mean([list(layer.output_errors.values()) for layer in report.layers])
    return size, error, shardbook.perplexity(output, text=held_out, baseline=source).ratio


sizes, errors = {}, {}
print(f"{'algorithm':24}{'rounding':13}size (KiB)  output error  perplexity ratio")
for name, options in SETTINGS.items():
    for rounding in ("nearest", "compensated"):
        size, error, ratio = measure(rounding=rounding, **options)
        sizes.setdefault(rounding, {})[name], errors.setdefault(rounding, {})[name] = size, error
        print(f"{name:24}{rounding:13}{size:10.1f}{error:13.2f}%{ratio:18.4f}")
        assert abs(ratio - 1) < 0.02  # this model's perplexity hardly moves
scratch.cleanup()

# %%
# Size against error
# ------------------
# In the figure, further left is smaller and lower down is more accurate.

size, error = sizes["compensated"], errors["compensated"]

figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
figure.suptitle("Size against output error for each quantization of the small GPT")
for name in SETTINGS:
    nearest = errors["nearest"][name]
    axes.plot([size[name]] * 2, [nearest, error[name]], color="#9aa5b1", zorder=1)
    hollow = axes.scatter(size[name], nearest, facecolor="white", edgecolor="#1f2933")
    filled = axes.scatter(size[name], error[name], color="#1f2933")
    label, point = name.replace(", ", ",\n"), (size[name], error[name])
    axes.annotate(label, point, xytext=(8, 0), textcoords="offset points", va="center")
axes.set(xlabel="size of the decoder layers (KiB)", ylabel="output error (%, logarithmic scale)")
axes.set(yscale="log", xlim=(0.9 * min(size.values()), 1.1 * max(size.values())))
axes.set_yticks([0.1, 0.3, 1, 3, 10], ["0.1", "0.3", "1", "3", "10"])
axes.minorticks_off()
axes.legend([hollow, filled], ["nearest rounding", "compensated rounding"], loc="lower left")
plt.show()

# %%
# The three 8-bit algorithms give nearly the same size. ``int8_wo`` is the most accurate, because it
# does not round the layers' inputs.

eight_bit = [size["int8_wo"], size["int8_sq"], size["fp8"]]
assert max(eight_bit) < 1.1 * min(eight_bit)
assert min(error, key=error.get) == "int8_wo"

# %%
# With 4 bits, smaller groups are more accurate but take more space, because each group stores its
# own float32 scale. Compensated rounding lowers the error of every algorithm, and adds no bytes.

assert error["int4_awq, groups of 16"] < error["int4_awq, groups of 64"]
assert size["int4_awq, groups of 16"] > size["int4_awq, groups of 64"]

assert all(errors["compensated"][name] < errors["nearest"][name] for name in SETTINGS)
assert sizes["compensated"] == sizes["nearest"]

# %%
# Do not choose an algorithm from this toy model. In real language models a few input channels have
# far larger values than the rest, so ``int8_sq`` loses more there than it does here.
