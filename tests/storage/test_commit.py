import errno
import json
import os
import shutil
import zlib

import pytest
import torch

import shardbook
from damage import begin_write, put
from shardbook.checkpoint import Checkpoint
from shardbook.formats import registry
from shardbook.formats.writing import WriteOptions
from shardbook.storage import replacing
from shardbook.storage.location import locate
from shardbook.storage.manifest import Manifest
from shardbook.storage.sink import Digest
from shardbook.storage.staging import clear_dead
from shardbook.tensors import in_memory


def write(path, value, format="torch_dist", overwrite=True):
    checkpoint = Checkpoint("memory", {"w": in_memory(torch.tensor([value]))})
    registry.write(checkpoint, path, format, WriteOptions(overwrite=overwrite))


def value_at(path):
    return shardbook.open(path).tensors["w"].read().item()


def test_an_overwrite_of_the_first_release_that_was_killed_between_its_renames(tmp_path):
    write(tmp_path / "c", 2)
    (tmp_path / "c").rename(tmp_path / ".c.replaced")
    assert value_at(tmp_path / "c") == 2
    with pytest.raises(shardbook.CheckpointError, match="already exists"):
        write(tmp_path / "c", 3, overwrite=False)
    assert (os.listdir(tmp_path), value_at(tmp_path / "c")) == (["c"], 2)


def test_a_file_that_arrives_just_before_the_exchange_is_given_back(tmp_path, monkeypatch):
    def exchange_late(new, target, exchange=replacing._exchange):
        put(target / "logs" / "late.txt")
        return exchange(new, target)

    write(tmp_path / "c", 1)
    monkeypatch.setattr(replacing, "_exchange", exchange_late)
    write(tmp_path / "c", 2)
    assert (value_at(tmp_path / "c"), (tmp_path / "c/logs/late.txt").read_text()) == (2, "mine")
    assert os.listdir(tmp_path) == ["c"]


def test_the_index_and_then_the_marker_are_the_last_to_arrive(tmp_path, monkeypatch):
    """PyTorch takes a folder for whole once it has .metadata, and Megatron once it has metadata.json."""
    arrived = []

    def replace(source, target, replace=os.replace):
        arrived.append(target.name)
        replace(source, target)

    put(tmp_path / "notes.txt")
    monkeypatch.setattr(os, "replace", replace)
    write(tmp_path, 1)
    assert arrived[-2:] == [".metadata", "metadata.json"] and "__0_0.distcp" in arrived


def cut_off_commit(folder, monkeypatch):
    """Leave `folder` with its old files moved out, and its new ones not yet in."""

    def replace(source, target, replace=os.replace):
        if target == folder / "common.pt":
            raise OSError(errno.EIO, "Input/output error")
        replace(source, target)

    write(folder, 1)
    put(folder / "notes.txt")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(shardbook.CheckpointError, match="Input/output error"):
            write(folder, 2)
        with pytest.raises(shardbook.CheckpointError, match="cannot be finished from here"):
            shardbook.open(folder)
    assert not (folder / "metadata.json").exists()


def test_a_reader_finishes_a_commit_that_was_cut_off_even_in_a_copy(tmp_path, monkeypatch):
    cut_off_commit(tmp_path / "c", monkeypatch)
    shutil.copytree(tmp_path / "c", tmp_path / "moved", copy_function=shutil.copyfile)
    assert value_at(tmp_path / "moved") == 2 and shardbook.verify(tmp_path / "moved").ok


def test_a_cut_off_commit_never_undoes_what_another_tool_wrote_since(tmp_path, monkeypatch):
    cut_off_commit(tmp_path / "c", monkeypatch)
    write(tmp_path / "theirs", 3)
    shutil.copytree(tmp_path / "theirs", tmp_path / "c", dirs_exist_ok=True)
    assert value_at(tmp_path / "c") == 3


@pytest.mark.parametrize("name", ["../outside", "link/outside"])
def test_a_journal_cannot_reach_outside_its_folder(tmp_path, name):
    write(tmp_path / "c", 1)
    status = put(tmp_path / "outside").stat()
    (tmp_path / "c" / "link").symlink_to(tmp_path)
    journal = {"staging": ".c.0123abcd.staging", "old": {name: [status.st_size, zlib.crc32(b"mine")]}, "new": []}
    put(tmp_path / "c" / ".shardbook-journal", json.dumps(journal))
    with pytest.raises(shardbook.CheckpointError, match="outside|behind a link"):
        shardbook.open(tmp_path / "c")
    assert (tmp_path / "outside").exists()


def test_debris_is_cleared_and_a_live_writer_is_not(tmp_path):
    (tmp_path / ".c.0123abcd.staging").mkdir()
    live = begin_write(tmp_path / "c")
    write(tmp_path / "c", 1)
    assert sorted(os.listdir(tmp_path)) == [live.output.location.parent.name, "c"]
    with pytest.raises(shardbook.CheckpointError, match="already exists"):
        live.commit()


def test_an_empty_folder_with_a_dead_writers_lock_stays(tmp_path):
    (tmp_path / ".c.0123abcd.staging").mkdir()
    put(tmp_path / "c" / ".shardbook-lock", "")
    assert clear_dead(tmp_path) == [".c.0123abcd.staging"]
    assert os.listdir(tmp_path) == ["c"] and os.listdir(tmp_path / "c") == []


def test_a_removal_that_was_cut_off_ends_with_its_folder(tmp_path):
    (tmp_path / ".c.0123abcd.staging").mkdir()
    put(tmp_path / "c" / "old")
    journal = {"staging": "../.c.0123abcd.staging", "old": {"old": [4, zlib.crc32(b"mine")]}, "new": []}
    put(tmp_path / "c" / ".shardbook-journal", json.dumps(journal))
    clear_dead(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_folder_that_is_no_checkpoint_is_never_replaced(tmp_path):
    (tmp_path / "metadata.json").write_text("{}")
    for format, phrase in [("torch_dist", "left alone"), ("safetensors", "is not one")]:
        with pytest.raises(shardbook.CheckpointError, match=phrase):
            write(tmp_path, 1, format)
    assert os.listdir(tmp_path) == ["metadata.json"]


def test_an_input_is_never_replaced(tmp_path):
    write(tmp_path / "c", 1)
    with pytest.raises(shardbook.CheckpointError, match="replace the input"):
        registry.write(shardbook.open(tmp_path / "c"), tmp_path / "c", "zarr", WriteOptions(overwrite=True))


def test_a_link_keeps_pointing_at_the_checkpoint(tmp_path):
    write(tmp_path / "real", 1)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", 2)
    assert (tmp_path / "link").is_symlink()
    assert value_at(tmp_path / "real") == 2


def test_an_open_checkpoint_never_mixes_with_its_replacement(tmp_path):
    write(tmp_path / "c", 1)
    opened = shardbook.open(tmp_path / "c")
    write(tmp_path / "c", 2)
    with pytest.raises(shardbook.CheckpointError, match="changed after"):
        opened.tensors["w"].read()


@pytest.mark.parametrize("format", ["torch_dist", "zarr"])
def test_the_manifest_covers_every_file(tmp_path, format):
    write(tmp_path, 1, format)
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    del files["shardbook.json"]
    assert Manifest.read(locate(tmp_path)).files == {
        name: Digest(len(data), zlib.crc32(data)) for name, data in files.items()
    }
