"""
Sum in bf16, or in something wider
==================================

Checkpoints that are stored in bf16 invite a sum in bf16. This script averages the same files three ways, and compares
each result with the best that bf16 can hold: the exact mean, rounded once.

See :doc:`/guide/averaging` for the command.
"""

import tempfile

import matplotlib.pyplot as plt
import torch

import shardbook

# %%
# Checkpoints that differ a little
# --------------------------------
# They share their weights, apart from noise of 5%, as neighbouring checkpoints of a run might.

generator = torch.Generator().manual_seed(0)
centre = torch.randn(256, 256, generator=generator)
members = [(centre + 0.05 * torch.randn(256, 256, generator=generator)).bfloat16() for _ in range(50)]

folder = tempfile.TemporaryDirectory()
paths = [f"{folder.name}/step_{step}.ckpt" for step in range(len(members))]
for member, path in zip(members, paths, strict=True):
    torch.save({"weight": member}, path)

# %%
# Three ways to average them
# --------------------------


def running_sum(count, dtype):
    total = torch.zeros(256, 256, dtype=dtype)
    for member in members[:count]:
        total += member
    return total / count


def with_shardbook(count):
    report = shardbook.average(paths[:count], f"{folder.name}/mean.ckpt", overwrite=True)
    return shardbook.open(report.output).tensors["weight"].read()


methods = {
    "bf16 sum": lambda count: running_sum(count, torch.bfloat16),
    "fp32 sum": lambda count: running_sum(count, torch.float32).bfloat16(),
    "shardbook.average": with_shardbook,
}
counts = [2, 3, 5, 10, 20, 50]
wrong, errors = {name: [] for name in methods}, {name: [] for name in methods}
for count in counts:
    exact = running_sum(count, torch.float64)
    for name, method in methods.items():
        result = method(count)
        wrong[name].append(100 * (result != exact.bfloat16()).double().mean().item())
        errors[name].append(((result - exact).norm() / (exact.bfloat16() - exact).norm()).item())
folder.cleanup()

for name in methods:
    share, error = wrong[name][counts.index(20)], errors[name][counts.index(20)]
    print(f"20 checkpoints, {name}: {share:.2f}% of values wrongly rounded, {error:.1f} times the least error")
assert max(wrong["shardbook.average"]) < 0.01

# %%
# The damage grows with the count
# -------------------------------
# For bf16 inputs with equal weights, an fp32 sum is about as good as Shardbook's float64, and their lines coincide.
# The wider type matters for fp32 checkpoints, to which an fp32 sum does what a bf16 sum does here.

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
figure.suptitle("Rounding error of an average of bf16 checkpoints, by the type of the sum")
for name, style in zip(methods, ("o-", "s-", "x--"), strict=True):
    left.plot(counts, wrong[name], style, label=name)
    right.plot(counts, errors[name], style)
left.set(xlabel="checkpoints", ylabel="values wrongly rounded (%)")
right.set(xlabel="checkpoints", ylabel="RMS error / that of rounding once", ylim=(0, None))
left.legend()
plt.show()
