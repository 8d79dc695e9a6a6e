"""Readers race an overwrite, and jobs race for a name. SHARDBOOK_THOROUGH=1 makes 2,000 reads on each layout."""

import collections
import contextlib
import itertools
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist

import shardbook
from damage import THOROUGH, put, write
from shardbook import CheckpointError, dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.errors import DamagedCheckpointError

NAMES = "abcd"


def overwrite(path, version, format):
    tensors = {name: torch.full((4,), float(version)) for name in NAMES}
    if format == "hf":
        write(path.with_name("source"), tensors, "hf", overwrite=True, config={"model_type": "toy", "version": version})
        shardbook.convert(path.with_name("source"), path, to="hf", max_shard_size=16, overwrite=True)
    else:
        write(path, tensors, format, overwrite=True, common={"version": version})


@contextlib.contextmanager
def overwritten_all_the_time(path, format):
    if (child := os.fork()) == 0:
        try:
            for version in itertools.count(1):
                overwrite(path, version, format)
                time.sleep(random.uniform(0, 0.02))
        finally:
            os._exit(1)
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def by_load(path):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    time.sleep(random.uniform(0, 0.004) * rank)
    wanted = {name: ShardedTensor.from_rank_offsets(name, torch.zeros(4 // ranks), (0, rank, ranks)) for name in NAMES}
    state = dist_checkpointing.load(wanted, path)
    return {state.pop("version"), *torch.cat(list(state.values())).tolist()}


def by_open(path):
    opened = shardbook.open(path)
    assert sorted(opened.tensors) == list(NAMES)
    versions = [each["version"] for each in (opened.common, opened.config) if "version" in each]
    return {*versions, *(value for tensor in opened.tensors.values() for value in tensor.read().tolist())}


def by_verify(path):
    report = shardbook.verify(path)
    assert report.ok, str(report)
    return by_open(path)


def race(path, format, read, reads):
    seen = []
    with overwritten_all_the_time(path, format) if dist.get_rank() == 0 else contextlib.nullcontext():
        # A slow machine may need more reads than that before it has seen an overwrite.
        while len(seen) < reads or len({min(each) for each in seen if each}) < 2:
            try:
                seen.append(read(path))
            except CheckpointError as error:
                assert not isinstance(error, DamagedCheckpointError), str(error)
                assert "changed after" in str(error) or "found different checkpoints" in str(error), str(error)
                seen.append(set())
    return seen


ONE_RANK = [("torch_dist", by_load), ("zarr", by_load), ("hf", by_open), ("torch_dist", by_verify), ("ckpt", by_open)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_read_gets_one_version_or_a_clear_error(tmp_path, ranks):
    kinds = list(itertools.product(ONE_RANK if ranks == 1 else ONE_RANK[:2], ("exchange", "journal")))

    def run_all():
        results = []
        for number, ((format, read), commit) in enumerate(kinds):
            path = tmp_path / str(number) / "saved"
            if dist.get_rank() == 0:
                overwrite(path, 0, format)
                if commit == "journal" and path.is_dir():
                    put(path / "notes.txt")
            dist.barrier()
            results += race(path, format, read, 2000 // len(kinds) if THOROUGH else 15)
        return results

    reads = [set().union(*each) for each in zip(*shardbook.launch(run_all, ranks), strict=True)]
    outcomes = collections.Counter(("error", "one version", "mixed")[min(2, len(each))] for each in reads)
    print(dict(outcomes))
    assert outcomes["mixed"] == 0 and outcomes["one version"]


def test_ranks_that_open_either_side_of_an_overwrite(tmp_path):
    """Each rank's own view is steady from the start of its load to the end, as when NFS shows one of them the past."""

    def load_own_copy():
        os.chdir(tmp_path / str(dist.get_rank()))
        with pytest.raises(CheckpointError, match="Ranks 0 and 1 found different checkpoints"):
            by_load("differs")
        return by_load("agrees")

    for rank in range(2):
        overwrite(tmp_path / str(rank) / "differs", rank, "torch_dist")
        overwrite(tmp_path / str(rank) / "agrees", 7, "torch_dist")
    assert shardbook.launch(load_own_copy, 2) == [{7}, {7}]


@pytest.mark.parametrize("target", ["new folder", "empty folder", "folder with files", "file"])
def test_of_jobs_that_save_to_one_name_exactly_one_succeeds(tmp_path, target):
    def save(path, version):
        if target == "file":
            return write(path, {name: torch.full((4,), float(version)) for name in NAMES}, "safetensors")
        state = {name: ShardedTensor.from_rank_offsets(name, torch.full((4,), float(version))) for name in NAMES}
        dist_checkpointing.save(state | {"version": version}, path, (("torch_dist", "zarr")[version % 2], 1))

    def contest(path):
        if "folder" in target and target != "new folder":
            path.mkdir() if target == "empty folder" else put(path / "notes.txt")
        start, jobs = time.time() + 0.05, []
        for version in range(3):
            if (job := os.fork()) == 0:
                try:
                    time.sleep(max(0, start - time.time()))
                    save(path, version)
                    os._exit(0)
                except CheckpointError as error:
                    os._exit(2 if "already exists" in str(error) else 1)
                finally:
                    os._exit(1)
            jobs.append(job)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]) for job in jobs]
        assert sorted(statuses) == [0, 2, 2] and by_verify(path) == {statuses.index(0)}

    rounds = 100 if THOROUGH else 4
    shardbook.launch(lambda: [contest(tmp_path / str(number)) for number in range(rounds)], 1)
    assert len(os.listdir(tmp_path)) == rounds
