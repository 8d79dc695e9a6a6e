"""A write that is killed leaves the old checkpoint or the new one, and the next write clears the debris."""

import collections
import itertools
import os
import random
import re
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardbook
from damage import THOROUGH, WRITTEN_FORMATS, killed_at, put, write
from shardbook import dist_checkpointing
from shardbook.storage import replacing

NAMES = [f"layer{index}.weight" for index in range(6)]
SIDE = 512 if THOROUGH else 128


def version_at(path):
    """Which version the checkpoint is, once it has been shown to be whole and unmixed."""
    report = shardbook.verify(path)
    assert report.ok and report.unchecked in ((), ("No checksum covers 1 file: notes.txt.",)), str(report)
    tensors = shardbook.open(path).tensors
    assert sorted(tensors) == NAMES
    (version,) = {value for tensor in tensors.values() for value in tensor.read().unique().tolist()}
    return int(version)


def debris(path):
    inside = (
        [each for each in path.iterdir() if re.match(r".*\.staging|\.shardbook-", each.name)] if path.is_dir() else []
    )
    return inside + [each for each in path.parent.iterdir() if each != path]


def filled(version, rows=SIDE):
    return {name: torch.full((rows, SIDE), float(version)) for name in NAMES}


def save(path, version, backend, asynchronous=False):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    state = {
        name: dist_checkpointing.ShardedTensor.from_rank_offsets(name, values, (0, rank, ranks))
        for name, values in filled(version, SIDE // ranks).items()
    }
    request = dist_checkpointing.save(state, path, (backend, 1), async_sharded_save=asynchronous, overwrite=True)
    if asynchronous:
        from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

        queue = AsyncCallsQueue()
        queue.schedule_async_request(request)
        queue.maybe_finalize_async_calls(blocking=True)


def overwrite(path, version, how, format):
    if how == "offline":
        write(path, filled(version), format, overwrite=True)
    else:
        save(path, version, format, how == "asynchronous")


def overwrite_and_die(path, version, how, format, victims, fraction, finished):
    """Time one overwrite, then have `victims` killed that `fraction` of the way into the next."""
    for _ in range(2):
        started = time.perf_counter()
        overwrite(path, version - 1, how, format)
    duration, pids = time.perf_counter() - started, [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() == 0 and os.fork() == 0:
        try:
            time.sleep(fraction * duration)
            for rank in victims:
                os.kill(pids[rank], signal.SIGKILL)
        finally:
            os._exit(0)
    overwrite(path, version, how, format)
    if dist.get_rank() in victims:
        finished.touch()
    time.sleep(60)


COLLECTIVE = list(itertools.product(("synchronous", "asynchronous"), ("torch_dist", "zarr"), ((0,), (1,), (0, 1))))
OFFLINE = [("offline", format, (0,)) for format in WRITTEN_FORMATS]


def test_kills_at_random_moments(tmp_path):
    chance, outcomes, finished = random.Random(0), collections.Counter(), tmp_path / "finished"
    kinds = itertools.cycle(COLLECTIVE + OFFLINE if THOROUGH else [COLLECTIVE[1], COLLECTIVE[8], COLLECTIVE[9]])
    while outcomes["old"] + outcomes["new"] < (200 if THOROUGH else 3):
        how, format, victims = kind = next(kinds)
        path = tmp_path / f"{how}-{format}" / "saved"
        with pytest.raises((ChildProcessError, shardbook.CheckpointError)):
            ranks = 1 if how == "offline" else 2
            shardbook.launch(overwrite_and_die, ranks, path, 2, *kind, chance.uniform(0, 1.1), finished)
        version = version_at(path)
        assert version == 2 if finished.exists() else version in (1, 2), kind
        outcomes["too late to count" if finished.exists() else ("old", "new")[version - 1]] += 1
        outcomes["left debris"] += bool(debris(path))
        finished.unlink(missing_ok=True)
        overwrite(path, 3, "offline" if how == "offline" else "synchronous", format)
        assert (version_at(path), debris(path)) == (3, []), kind
    print(dict(outcomes))


def kill_at_every_step(path, format, can_exchange, is_shared):
    if not can_exchange:
        replacing._exchange = lambda *_: False
    versions = []
    for step in itertools.count():
        write(path, filled(1, 1), format, overwrite=True)
        assert debris(path) == []
        mine = [put(path / name) for name in ("notes.txt", "logs/loss.csv")] if is_shared and path.is_dir() else []
        killed = killed_at(step, lambda: write(path, filled(2, 1), format, overwrite=True))
        assert [file.read_text() for file in mine] == ["mine"] * len(mine)
        if format == "torch_dist" and (path / "metadata.json").exists():
            assert version_for_pytorch(path) == version_at(path)
        versions.append(version_at(path))
        if not killed:
            return versions


def version_for_pytorch(path):
    """Other tools know nothing of our journal. For them, a folder that has its marker must be whole."""
    loaded = filled(0, 1)
    dcp.load(loaded, checkpoint_id=path)
    (version,) = torch.cat(list(loaded.values())).unique().tolist()
    return version


@pytest.mark.parametrize(
    ("format", "can_exchange", "is_shared"),
    list(itertools.product(WRITTEN_FORMATS, (True, False), (True, False)))
    if THOROUGH
    else [("torch_dist", True, False), ("torch_dist", False, False), ("hf", True, True), ("nemo", True, False)],
)
def test_a_kill_before_each_change_to_the_folder(tmp_path, format, can_exchange, is_shared):
    (versions,) = shardbook.launch(kill_at_every_step, 1, tmp_path / "saved", format, can_exchange, is_shared)
    print(f"{len(versions) - 1} kills")
    assert versions == sorted(versions) and versions.count(1) >= 3 and versions.count(2) >= 2


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_killed_prune_leaves_no_half_checkpoint(tmp_path, is_shared):
    def kill_prunes(run):
        for step in itertools.count():
            shutil.rmtree(run, ignore_errors=True)
            for version in (1, 2):
                write(run / f"step_{version}", filled(version, 1))
            mine = [put(run / "step_1" / "notes.txt")] if is_shared else []
            killed = killed_at(step, lambda: shardbook.prune(run, keep=1))
            assert all(file.exists() for file in mine) and version_at(run / "step_2") == 2
            if (run / "step_1" / "metadata.json").exists():
                assert version_for_pytorch(run / "step_1") == 1
            shardbook.prune(run, keep=1)
            left = [each for each in run.rglob("*") if "step_2" not in each.parts]
            assert left == ([run / "step_1", *mine] if is_shared else []), step
            if not killed:
                return step

    assert shardbook.launch(kill_prunes, 1, tmp_path / "run")[0] > 4
