"""
The timeline of an asynchronous save
====================================

A synchronous save stops training until the files are on the disk. An asynchronous one stops it only for a copy into
host memory. This script times both on two ranks, and draws what each rank was doing.

The times are those of the machine that built this page, and vary from run to run. :doc:`/guide/performance` has
careful measurements, and :doc:`/guide/strategies` explains the calls.
"""

import contextlib
import tempfile
import time

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from matplotlib.patches import Patch

import shardbook
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from shardbook.drawing import rank_colour

STEPS, SAVE_AFTER = 12, 3
folder = tempfile.TemporaryDirectory()

# %%
# A training loop with a stopwatch
# --------------------------------
# Each rank has 32 MiB of weights. A step adds 1 to them and then sleeps, as a host does while its GPU computes.


def train(asynchronous):
    rank, queue, spans = dist.get_rank(), AsyncCallsQueue(), []
    weights = torch.zeros(8 << 20, device=shardbook.device())
    state = {"weights": ShardedTensor.from_rank_offsets("weights", weights, (0, rank, 2))}

    @contextlib.contextmanager
    def timed(activity):
        start = time.perf_counter()
        yield
        spans.append((activity, start, time.perf_counter()))

    # The first asynchronous save allocates its buffers. Later ones, like the one timed here, reuse them.
    dist_checkpointing.save(state, f"{folder.name}/first", async_sharded_save=True, overwrite=True).execute_sync()

    for step in range(1, STEPS + 1):
        with timed("step"):
            weights += 1
            time.sleep(0.02)
        if step == SAVE_AFTER:
            with timed("stall"):
                request = dist_checkpointing.save(
                    state, f"{folder.name}/{asynchronous}", async_sharded_save=asynchronous
                )
            if asynchronous:
                write = timed("background")(request.async_fn)
                queue.schedule_async_request(request._replace(async_fn=write))
        queue.maybe_finalize_async_calls()
    queue.close()
    return spans


runs = {"Synchronous": shardbook.launch(train, 2, False), "Asynchronous": shardbook.launch(train, 2, True)}

# %%
# Training changed the weights while they were being written. The file still holds their values at the call.

saved = shardbook.open(f"{folder.name}/True").tensors["weights"].read()
assert (saved == SAVE_AFTER).all()
print("Saved values:", saved.unique().tolist())
folder.cleanup()

# %%
# The timelines
# -------------

figure, panels = plt.subplots(2, 1, figsize=(8, 4.4), sharex=True, layout="constrained")
figure.suptitle("What each rank does during a save")
STYLES = {"stall": {"facecolor": "#1f2933"}, "background": {"facecolor": "white", "hatch": "////"}}
for axes, (name, spans_by_rank) in zip(panels, runs.items(), strict=True):
    for rank, spans in enumerate(spans_by_rank):
        origin = spans[0][1]
        for activity, start, stop in spans:
            lane = (rank + 0.2, 0.2) if activity == "background" else (rank - 0.3, 0.45)
            style = STYLES.get(activity, {"facecolor": rank_colour(rank)})
            axes.broken_barh([(1000 * (start - origin), 1000 * (stop - start))], lane, edgecolor="#1f2933", **style)
    stall = max(stop - start for spans in spans_by_rank for activity, start, stop in spans if activity == "stall")
    axes.set_title(f"{name}: training stops for {1000 * stall:.0f} ms", fontsize=10)
    axes.set(yticks=[0, 1], yticklabels=["rank 0", "rank 1"], ylim=(1.55, -0.45))
panels[1].set_xlabel("milliseconds")
legend = [
    Patch(facecolor=rank_colour(0), edgecolor="#1f2933", label="training step"),
    Patch(**STYLES["stall"], label="inside save()"),
    Patch(**STYLES["background"], edgecolor="#1f2933", label="writing and committing in the background"),
]
figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
plt.show()

# %%
# The writing has not gone away. It has moved to a thread, where it competes with the training loop for the host's CPU
# and memory bandwidth. The checkpoint exists only when the hatched bars end, so a crash before then resumes from the
# one before.
