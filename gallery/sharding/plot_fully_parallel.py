"""
Bytes per rank, with and without the fully parallel wrapper
===========================================================

With data parallelism, several ranks hold a copy of each weight, and by default only the first of
them writes it. A save is not finished until the busiest rank is, so it pays to share out the
writing. This script saves a small GPT both ways, and measures how much each rank wrote.

The job has six ranks, at TP2 x DP3: tensor parallelism (TP) splits the model between two ranks, and
data parallelism (DP) keeps three copies of that pair. :doc:`/guide/strategies` explains the
wrapper that shares out the writing.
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
default_path, parallel_path = Path(folder.name, "default"), Path(folder.name, "parallel")

# %%
# Save twice
# ----------
# A *strategy* is the object that carries out a save. We save the same state dict with the default
# strategy, and again with that strategy inside ``FullyParallelSaveStrategyWrapper``.
# :func:`shardbook.diff` confirms that the two checkpoints hold the same tensors.


def save_both():
    config = GPTConfig(vocab_size=512, hidden_size=128, ffn_hidden_size=384, num_layers=4)
    model = GPT(config, ParallelLayout.create(tp=2, pp=1)).to(shardbook.device())
    state = model.sharded_state_dict()
    strategy = TorchDistSaveShardedStrategy()
    dist_checkpointing.save(state, default_path, strategy)
    dist_checkpointing.save(state, parallel_path, FullyParallelSaveStrategyWrapper(strategy))


shardbook.launch(save_both, RANKS)
assert shardbook.diff(default_path, parallel_path).equal

# %%
# Measure the files
# -----------------
# The name of each data file starts with the number of the rank that wrote it, so we can add up the
# file sizes for each rank.


def kib_written(path, rank):
    return sum(file.stat().st_size for file in path.glob(f"__{rank}_*.distcp")) / 1024


default = [kib_written(default_path, rank) for rank in range(RANKS)]
parallel = [kib_written(parallel_path, rank) for rank in range(RANKS)]
folder.cleanup()

written = {"Default": default, "Fully parallel": parallel}
for name, sizes in written.items():
    print(f"{name}: {sum(sizes):,.0f} KiB in all, {max(sizes):,.0f} KiB from the busiest rank")

# %%
# By default, ranks 0 and 1 write everything. With the wrapper the total is the same, but the
# busiest rank writes about a third as much, because three ranks hold each weight.

assert default[2:] == [0, 0, 0, 0]
assert abs(sum(parallel) / sum(default) - 1) < 0.01
assert 0.3 < max(parallel) / max(default) < 0.4

figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
figure.suptitle("Data written by each rank at TP2 x DP3")
colours = [rank_colour(rank) for rank in range(RANKS)]
for axes, (name, sizes) in zip(panels, written.items(), strict=True):
    bars = axes.bar(range(RANKS), sizes, color=colours, edgecolor="#1f2933")
    axes.bar_label(bars, fmt="{:,.0f}", fontsize=8, padding=2)
    axes.set(title=name, xlabel="rank")
    axes.margins(y=0.1)
panels[0].set_ylabel("data written (KiB)")
plt.show()

# %%
# This script measures bytes, not time. The save gets faster by the same factor only if your storage
# can take the writes of several ranks at once.
