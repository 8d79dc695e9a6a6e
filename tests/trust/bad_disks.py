"""Saves to a full disk and a read-only one. Run by test_bad_disks.py, in a mount namespace of its own."""

import json
import subprocess
import sys
from pathlib import Path

import shardbook


def mount(options, disk):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", disk], check=True)


def attempt_all(disk, source):
    import torch
    import torch.distributed as dist

    from shardbook import dist_checkpointing
    from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
    from shardbook.team import Team

    rank = dist.get_rank()

    def save(path, rows, backend="torch_dist", asynchronous=False):
        # Only the last rank has much to write, so the other has to be told.
        mine = torch.full((rows if rank else 1, 256), float(rows))
        state = {"w": dist_checkpointing.ShardedTensor.from_rank_offsets(f"w{rank}", mine)}
        request = dist_checkpointing.save(state, path, (backend, 1), async_sharded_save=asynchronous, overwrite=True)
        if asynchronous:
            queue = AsyncCallsQueue()
            queue.schedule_async_request(request)
            queue.maybe_finalize_async_calls(blocking=True)

    target = disk / "saved"
    writers = {
        "torch_dist": lambda: save(target, 2048),
        "zarr": lambda: save(target, 2048, "zarr"),
        "asynchronous": lambda: save(target, 2048, asynchronous=True),
        "average": lambda: shardbook.average([source, source], target, overwrite=True, team=Team.current()),
    }
    for format in ("safetensors", "ckpt", "nemo"):
        writers[format] = lambda to=format: shardbook.convert(source, disk / f"a.{to}", to=to, team=Team.current())
    save(source, 2048)
    save(target, 1)
    messages = {}
    for state in ("full", "read-only"):
        if state == "read-only" and rank == 0:
            mount("remount,ro", disk)
        for name, writer in writers.items():
            dist.barrier()
            try:
                writer()
                messages[f"{state} {name}"] = "no error"
            except shardbook.CheckpointError as error:
                messages[f"{state} {name}"] = str(error)
    old_is_whole = shardbook.verify(target).ok and shardbook.open(target).tensors["w1"].shape == (1, 256)
    return messages, old_is_whole, [each.name for each in disk.iterdir()]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "disk").mkdir()
    mount("size=512k", folder / "disk")
    (folder / "result.json").write_text(json.dumps(shardbook.launch(attempt_all, 2, folder / "disk", folder / "big")))
