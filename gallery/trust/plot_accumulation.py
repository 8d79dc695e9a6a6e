"""
Sum in bf16, or in something wider
==================================

If you average bfloat16 (bf16) checkpoints by adding them up in bf16, every addition rounds the
running total, and the errors accumulate. This script averages the same checkpoints in three ways,
and measures the error of each.

The reference is the best result that bf16 can hold: the exact mean, rounded to bf16 once.
:doc:`/guide/averaging` explains the averaging command.
"""

import tempfile

import matplotlib.pyplot as plt
import torch

import shardbook

# %%
# Checkpoints that differ a little
# --------------------------------
# We make 50 checkpoints of one matrix. Each holds the same weights plus its own noise of 5%, as
# neighbouring checkpoints of a training run might.

generator = torch.Generator().manual_seed(0)
centre = torch.randn(256, 256, generator=generator)
fp32_weights = [centre + 0.05 * torch.randn(256, 256, generator=generator) for _ in range(50)]
bf16_weights = [weight.bfloat16() for weight in fp32_weights]

folder = tempfile.TemporaryDirectory()


def save_each(weights, name):
    paths = [f"{folder.name}/{name}_{step}.ckpt" for step in range(len(weights))]
    for weight, path in zip(weights, paths, strict=True):
        torch.save({"weight": weight}, path)
    return paths


bf16_paths = save_each(bf16_weights, "bf16")

# %%
# Three ways to average them
# --------------------------
# The first two ways keep a running sum, in bf16 or in float32 (fp32). The third is
# :func:`shardbook.average`, which sums in float64. All three give a bf16 result.
#
# We measure two things. A value is *wrongly rounded* if it differs from the reference. The *error
# ratio* is the result's root-mean-square distance from the exact mean, divided by the reference's
# distance, so 1 is the best possible.


def mean_by_running_sum(weights, dtype):
    total = torch.zeros(256, 256, dtype=dtype)
    for weight in weights:
        total += weight
    return total / len(weights)


def mean_by_shardbook(paths):
    report = shardbook.average(paths, f"{folder.name}/mean.ckpt", overwrite=True)
    return shardbook.open(report.output).tensors["weight"].read()


def percent_wrong(result, exact):
    return 100 * (result != exact.to(result.dtype)).double().mean().item()


counts = [2, 3, 5, 10, 20, 50]
wrong, ratios = {}, {}
for count in counts:
    weights = bf16_weights[:count]
    exact = mean_by_running_sum(weights, torch.float64)
    results = {
        "bf16 sum": mean_by_running_sum(weights, torch.bfloat16),
        "fp32 sum": mean_by_running_sum(weights, torch.float32).bfloat16(),
        "shardbook.average": mean_by_shardbook(bf16_paths[:count]),
    }
    for name, result in results.items():
        ratio = (result - exact).norm() / (exact.bfloat16() - exact).norm()
        wrong.setdefault(name, []).append(percent_wrong(result, exact))
        ratios.setdefault(name, []).append(ratio.item())

twenty = counts.index(20)
print("mean of 20 checkpoints  wrongly rounded  error ratio")
for name in wrong:
    print(f"{name:22}{wrong[name][twenty]:16.2f}%{ratios[name][twenty]:13.1f}")

# %%
# The damage grows with the count
# -------------------------------
# With 20 checkpoints, the bf16 sum gets more than half of the values wrong, and its error grows
# with the number of checkpoints. For bf16 checkpoints that count equally, an fp32 sum is about as
# good as Shardbook's float64 sum, so their lines lie on top of each other.

assert wrong["bf16 sum"][twenty] > 50
assert ratios["bf16 sum"] == sorted(ratios["bf16 sum"])
assert max(wrong["fp32 sum"] + wrong["shardbook.average"]) < 0.01  # percent

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
figure.suptitle("Rounding error of an average of bf16 checkpoints, by the dtype of the sum")
for name, style in zip(wrong, ("o-", "s-", "x--"), strict=True):
    left.plot(counts, wrong[name], style, label=name)
    right.plot(counts, ratios[name], style)
left.set(xlabel="number of checkpoints averaged", ylabel="values wrongly rounded (%)")
right.set(xlabel="number of checkpoints averaged", ylabel="error ratio (1 is best)", ylim=(0, None))
figure.legend(loc="outside lower center", ncols=3, frameon=False)
plt.show()

# %%
# Why Shardbook sums in float64
# -----------------------------
# The sum needs a wider dtype than the checkpoints have. If the checkpoints are fp32, an fp32 sum
# rounds many values wrongly too, although each error is far smaller than in bf16.

weights = fp32_weights[:20]
exact = mean_by_running_sum(weights, torch.float64)
by_fp32 = percent_wrong(mean_by_running_sum(weights, torch.float32), exact)
by_shardbook = percent_wrong(mean_by_shardbook(save_each(weights, "fp32")), exact)
folder.cleanup()

assert by_fp32 > 30 and by_shardbook < 1
print(f"wrongly rounded: {by_fp32:.2f}% by an fp32 sum, {by_shardbook:.2f}% by shardbook.average")
