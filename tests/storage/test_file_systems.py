"""Saves on file systems that a test cannot mount, imitated from their documentation by patching the system calls."""

import errno
import fcntl
import os
import socket
import time
from pathlib import Path

import pytest
import torch

import shardbook
from damage import WRITTEN_FORMATS, begin_write, names_below, put, snapshot, weights, write
from shardbook import CheckpointError, dist_checkpointing
from shardbook.storage import disk, replacing
from shardbook.storage.disk import is_visible
from shardbook.team import Team
from shardbook.tensors import Computed


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def limit_renames(monkeypatch, error_for):
    def rename(source, target, rename=os.rename):
        code = error_for(Path(source))
        return failing(code)() if code else rename(source, target)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(replacing, "_exchange", lambda *_: False)


def gcsfuse(monkeypatch):
    """Files and empty folders can be renamed."""
    limit_renames(monkeypatch, lambda path: errno.EMFILE if path.is_dir() and os.listdir(path) else 0)


def mountpoint(monkeypatch, renames_files=False):
    """A file is written once, from its start to its end. Only S3 Express renames, and only files."""

    def pwrite(descriptor, data, offset, pwrite=os.pwrite):
        is_ours = os.fstat(descriptor).st_nlink  # a temporary file has no name, and is on another disk
        return (
            failing(errno.EINVAL)()
            if is_ours and offset < os.fstat(descriptor).st_size
            else pwrite(descriptor, data, offset)
        )

    limit_renames(monkeypatch, lambda path: errno.EPERM if path.is_dir() else 0 if renames_files else errno.ENOTSUP)
    monkeypatch.setattr(os, "pwrite", pwrite)
    for call in ("chmod", "fchmod", "chown"):
        monkeypatch.setattr(os, call, failing(errno.ENOSYS))


def s3_express(monkeypatch):
    mountpoint(monkeypatch, renames_files=True)


@pytest.mark.parametrize("mount", [gcsfuse, mountpoint, s3_express])
@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_a_mounted_bucket_gets_the_same_bytes(tmp_path, monkeypatch, mount, format):
    expected = [list(snapshot(write(tmp_path / f"disk{n}" / "c", weights(n), format)).values()) for n in (0, 1)]
    mount(monkeypatch)
    path = write(tmp_path / "bucket" / "c", weights(0), format)
    assert list(snapshot(path).values()) == expected[0]
    with pytest.raises(CheckpointError, match="already exists"):
        write(path, weights(1), format, overwrite=mount is mountpoint)
    if mount is not mountpoint:
        write(path, weights(1), format, overwrite=True)
    assert list(snapshot(path).values()) == expected[mount is not mountpoint] and os.listdir(path.parent) == ["c"]


@pytest.mark.parametrize("mount", [gcsfuse, mountpoint])
def test_two_ranks_save_and_prune_in_a_bucket(tmp_path, mount):
    def train():
        mount(pytest.MonkeyPatch())
        rank = torch.distributed.get_rank()
        for step in (1, 2):
            half = dist_checkpointing.ShardedTensor.from_rank_offsets("w", torch.tensor([step + rank]), (0, rank, 2))
            dist_checkpointing.save({"w": half}, tmp_path / f"step_{step}")
        return rank or shardbook.prune(tmp_path, keep=1).removed

    assert shardbook.launch(train, 2)[0] == ("step_1",) and os.listdir(tmp_path) == ["step_2"]
    assert dist_checkpointing.load_plain_tensors(tmp_path / "step_2")["w"].tolist() == [2, 3]


@pytest.mark.parametrize("format", ["torch_dist", "safetensors"])
def test_a_failed_write_to_a_bucket_leaves_the_name_free(tmp_path, monkeypatch, format):
    from shardbook.checkpoint import Checkpoint
    from shardbook.formats import registry

    mountpoint(monkeypatch)
    with pytest.raises(CheckpointError, match="Input/output"):
        registry.write(
            Checkpoint(format, {"w": Computed((2,), torch.float32, failing(errno.EIO))}), tmp_path / "c", format
        )
    assert names_below(tmp_path) == []
    assert shardbook.verify(write(tmp_path / "c", weights(), format)).ok


def test_a_name_that_nfs_remembers_as_absent(tmp_path, monkeypatch):
    """NFS answers from its cache that a name is missing, until the folder that holds the name is listed."""
    remembered = {tmp_path / "run", tmp_path / "run" / "step_1"}

    def stat(path, *args, stat=os.stat, **options):
        is_cached = isinstance(path, str | Path) and not remembered.isdisjoint([Path(path), *Path(path).parents])
        return failing(errno.ENOENT)() if is_cached else stat(path, *args, **options)

    def scandir(folder, scandir=os.scandir):
        stat(folder)
        remembered.difference_update([name for name in remembered if name.parent == Path(folder)])
        return scandir(folder)

    witness = put(tmp_path / "run" / "step_1" / "made-by-the-leader")
    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(os, "scandir", scandir)
    monkeypatch.setattr(disk, "_SECONDS_TO_APPEAR", 0)
    assert not os.path.exists(witness)
    disk.require_shared(witness, "run", Team())
    assert not is_visible(tmp_path / "run" / "step_2")
    with pytest.raises(CheckpointError, match="not on a file system that all ranks share"):
        disk.require_shared(tmp_path / "run" / "step_2", "run", Team())


@pytest.mark.parametrize("locks", ["none", "local to each machine"])
def test_silence_from_another_machine_is_not_death_until_an_hour_has_passed(tmp_path, monkeypatch, locks):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS) if locks == "none" else lambda *_: None)
    write(tmp_path / "step_1", weights())
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        running = begin_write(tmp_path / "step_2")
    assert shardbook.prune(tmp_path, keep=1).removed == ()
    write(tmp_path / "step_1", weights(1), overwrite=True)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 3700)
    assert shardbook.prune(tmp_path, keep=1).removed == (running.output.location.parent.name,)
    with pytest.raises(CheckpointError, match="went missing"):
        running.output.written["common.pt"] = (1, 1)
        running.commit()


def test_what_a_killed_save_left_in_a_bucket_can_be_overwritten(tmp_path, monkeypatch):
    put(tmp_path / "c" / "common.pt", "cut short")
    mountpoint(monkeypatch)
    assert shardbook.verify(write(tmp_path / "c", weights(), overwrite=True)).ok
