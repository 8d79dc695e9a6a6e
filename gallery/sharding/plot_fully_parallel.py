"""
Bytes per rank, with and without the fully parallel wrapper
===========================================================

Under data parallelism several ranks hold each weight, and by default the first of them writes it. The save lasts as
long as the busiest rank takes. Here a small GPT at TP2 x DP3 is saved both ways, and the files on disk are measured.

The guide explains the wrapper in :doc:`/guide/strategies`.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

import shardbook
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from shardbook.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from shardbook.drawing import rank_colour
from shardbook.training import GPT, GPTConfig, ParallelLayout

RANKS = 6
folder = tempfile.TemporaryDirectory()
default, balanced = Path(folder.name, "default"), Path(folder.name, "balanced")

# %%
# Save twice
# ----------
# The model and its sharded state dict are the same. Only the strategy differs.


def save_both():
    config = GPTConfig(vocab_size=512, hidden_size=128, ffn_hidden_size=384, num_layers=4)
    state = GPT(config, ParallelLayout.create(tp=2, pp=1)).to(shardbook.device()).sharded_state_dict()
    strategy = TorchDistSaveShardedStrategy()
    dist_checkpointing.save(state, default, strategy)
    dist_checkpointing.save(state, balanced, FullyParallelSaveStrategyWrapper(strategy))


shardbook.launch(save_both, RANKS)
assert shardbook.diff(default, balanced).equal

# %%
# Measure the files
# -----------------
# A data file's name starts with the rank that wrote it.


def kib_by_rank(path):
    return [sum(file.stat().st_size for file in path.glob(f"__{rank}_*.distcp")) / 1024 for rank in range(RANKS)]


written = {"Default": kib_by_rank(default), "Fully parallel": kib_by_rank(balanced)}
folder.cleanup()
for name, sizes in written.items():
    print(f"{name}: {sum(sizes):,.0f} KiB in all, {max(sizes):,.0f} KiB on the busiest rank")
assert max(written["Fully parallel"]) < 0.4 * max(written["Default"])

figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
figure.suptitle("Bytes written by each rank at TP2 x DP3")
for axes, (name, sizes) in zip(panels, written.items(), strict=True):
    bars = axes.bar(range(RANKS), sizes, color=[rank_colour(rank) for rank in range(RANKS)], edgecolor="#1f2933")
    axes.bar_label(bars, fmt="{:,.0f}", fontsize=8)
    axes.set(title=name, xlabel="rank")
    axes.margins(y=0.1)
panels[0].set_ylabel("KiB")
plt.show()

# %%
# The total is the same, and so are the tensors. The busiest rank's share falls by about the data-parallel size. Whether
# the time falls as far depends on the storage: it must be able to take several ranks' writes at once.
