"""A write that is killed leaves the old checkpoint or the new one, and the next write clears the debris."""

import collections
import itertools
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import shardbook
from damage import THOROUGH, WRITTEN_FORMATS, write
from shardbook import dist_checkpointing
from shardbook.storage import commit

NAMES = [f"layer{index}.weight" for index in range(6)]
SIDE = 512 if THOROUGH else 128


def version_at(path):
    """Which version the checkpoint is, once it has been shown to be whole and unmixed."""
    report = shardbook.verify(path)
    assert report.ok and not report.unchecked, str(report)
    tensors = shardbook.open(path).tensors
    assert sorted(tensors) == NAMES
    (version,) = {value for tensor in tensors.values() for value in tensor.read().unique().tolist()}
    return int(version)


def debris(path):
    inside = [each for each in path.iterdir() if each.name.endswith(".staging")] if path.is_dir() else []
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


def killed_at(step, work):
    """Run `work` in a child that is killed just before its `step`-th change to a folder. False if it made fewer."""
    if (child := os.fork()) == 0:
        try:
            steps = itertools.count()

            def count_down(event, arguments):
                creates = event == "open" and arguments[2] & os.O_CREAT
                changes = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "ctypes.dlsym")
                if (creates or changes) and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(count_down)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def kill_at_every_step(path, format, can_exchange):
    if not can_exchange:
        commit._exchange = lambda *_: False
    versions = []
    for step in itertools.count():
        write(path, filled(1, 1), format, overwrite=True)
        assert debris(path) == []
        killed = killed_at(step, lambda: write(path, filled(2, 1), format, overwrite=True))
        versions.append(version_at(path))
        if not killed:
            return versions


@pytest.mark.parametrize(
    ("format", "can_exchange"),
    list(itertools.product(WRITTEN_FORMATS, (True, False))) if THOROUGH else [("torch_dist", False), ("nemo", True)],
)
def test_a_kill_before_each_change_to_the_folder(tmp_path, format, can_exchange):
    (versions,) = shardbook.launch(kill_at_every_step, 1, tmp_path / "saved", format, can_exchange)
    print(f"{len(versions) - 1} kills")
    assert versions == sorted(versions) and versions.count(1) >= 3 and versions.count(2) >= 2


def test_a_killed_prune_leaves_no_half_checkpoint(tmp_path):
    def kill_prunes(run):
        for step in itertools.count():
            shutil.rmtree(run, ignore_errors=True)
            for version in (1, 2):
                write(run / f"step_{version}", filled(version, 1))
            killed = killed_at(step, lambda: shardbook.prune(run, keep=1))
            assert [version_at(each) for each in sorted(run.glob("step_*"))] in ([1, 2], [2])
            shardbook.prune(run, keep=1)
            assert debris(run / "step_2") == []
            if not killed:
                return step

    assert shardbook.launch(kill_prunes, 1, tmp_path / "run")[0] > 4
