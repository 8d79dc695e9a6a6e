"""
The timeline of an asynchronous save
====================================

A synchronous save stops training until the files are on disk. An asynchronous save returns once it
has copied the tensors into host memory, and writes the files while training continues. This script
times both kinds on two ranks, and draws what each rank was doing.

The times come from the machine that built this page, and vary from run to run.
:doc:`/guide/performance` has careful measurements, and :doc:`/guide/strategies` explains the calls.
"""

import contextlib
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from matplotlib.patches import Patch

import shardbook
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from shardbook.drawing import INK, rank_colour

STEPS, SAVE_AFTER = 12, 3
scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)

# %%
# What an asynchronous save promises
# ----------------------------------
# With ``async_sharded_save=True``, ``save`` returns a request that does the writing later. Until
# then the checkpoint is incomplete: it lacks ``metadata.json``, the file that is written last. You
# may change the weights as soon as ``save`` returns, because the request has its own copy.


def state_of(weights):
    return {"weights": ShardedTensor.from_rank_offsets("weights", weights, (0, dist.get_rank(), 2))}


def saved_values(path):
    return shardbook.open(path).tensors["weights"].read().unique().tolist()


def change_the_weights_before_writing(path):
    weights = torch.zeros(4, device=shardbook.device())
    request = dist_checkpointing.save(state_of(weights), path, async_sharded_save=True)
    assert not (path / "metadata.json").exists()
    weights += 1
    request.execute_sync()  # write now, and wait until the files are complete
    assert (path / "metadata.json").exists()


shardbook.launch(change_the_weights_before_writing, 2, folder / "zeros")
assert saved_values(folder / "zeros") == [0]

# %%
# A training loop with a stopwatch
# --------------------------------
# Each rank has 32 MiB of weights. A training step adds 1 to them and then sleeps for 20 ms, as a
# host waits while its GPU computes. The loop saves after the third step. It hands an asynchronous
# request to an ``AsyncCallsQueue``, which runs the request in a background thread.


def train(path, asynchronous):
    queue, spans = AsyncCallsQueue(), []
    weights = torch.zeros(8 << 20, device=shardbook.device())
    state = state_of(weights)

    @contextlib.contextmanager
    def timed(activity):
        start = time.perf_counter()
        yield
        spans.append((activity, start, time.perf_counter()))

    # The first asynchronous save allocates buffers that later saves reuse, so we do not time it.
    dist_checkpointing.save(state, f"{path} warm-up", async_sharded_save=True).execute_sync()

    for step in range(1, STEPS + 1):
        with timed("step"):
            weights += 1
            time.sleep(0.02)
        if step == SAVE_AFTER:
            with timed("save"):
                request = dist_checkpointing.save(state, path, async_sharded_save=asynchronous)
            if asynchronous:
                timed_write = timed("background")(request.async_fn)
                queue.schedule_async_request(request._replace(async_fn=timed_write))
        queue.maybe_finalize_async_calls()
    queue.close()
    return spans


runs = {}
for name, asynchronous in {"Synchronous": False, "Asynchronous": True}.items():
    runs[name] = shardbook.launch(train, 2, folder / name, asynchronous)
    assert saved_values(folder / name) == [SAVE_AFTER]  # the weights as they were at the call
scratch.cleanup()

# %%
# The timelines
# -------------
# Each row is one rank. Training is stopped during the dark bars. Any gaps between later steps are
# time spent in the queue, mostly while the ranks ask each other whether the writing has finished.

figure, panels = plt.subplots(2, 1, figsize=(8, 4.4), sharex=True, layout="constrained")
figure.suptitle("What each rank does during a save")
STYLES = {"save": {"facecolor": INK}, "background": {"facecolor": "white", "hatch": "////"}}
for axes, (name, spans_by_rank) in zip(panels, runs.items(), strict=True):
    stalls = []
    for rank, spans in enumerate(spans_by_rank):
        origin = spans[0][1]
        for activity, start, stop in spans:
            left, width = 1000 * (start - origin), 1000 * (stop - start)
            lane = (rank + 0.2, 0.2) if activity == "background" else (rank - 0.3, 0.45)
            style = STYLES.get(activity, {"facecolor": rank_colour(0)})
            axes.broken_barh([(left, width)], lane, edgecolor=INK, **style)
            if activity == "save":
                stalls.append(width)
    axes.set_title(f"{name}: training stops for {max(stalls):.0f} ms", fontsize=10)
    axes.set(yticks=[0, 1], yticklabels=["rank 0", "rank 1"], ylim=(1.55, -0.45))
panels[1].set_xlabel("time since the first step (ms)")
legend = [
    Patch(facecolor=rank_colour(0), edgecolor=INK, label="training step"),
    Patch(**STYLES["save"], label="inside save()"),
    Patch(**STYLES["background"], edgecolor=INK, label="writing in the background"),
]
figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
plt.show()

# %%
# An asynchronous save does not remove the work of writing. It moves that work to a thread, which
# competes with the training loop for the host's CPU and memory bandwidth. The checkpoint is
# complete only when the hatched bars end. If the job crashes before then, it must resume from the
# previous checkpoint.
