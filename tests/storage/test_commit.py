import os

import pytest
import torch

import shardbook
from damage import begin_write
from shardbook.checkpoint import Checkpoint
from shardbook.formats import registry
from shardbook.formats.writing import WriteOptions
from shardbook.storage import commit
from shardbook.storage.location import locate
from shardbook.storage.output import Manifest
from shardbook.storage.sink import Digest
from shardbook.tensors import in_memory


def write(path, value, format="torch_dist", overwrite=True):
    checkpoint = Checkpoint("memory", {"w": in_memory(torch.tensor([value]))})
    registry.write(checkpoint, path, format, WriteOptions(overwrite=overwrite))


def value_at(path):
    return shardbook.open(path).tensors["w"].read().item()


def test_two_renames_stand_in_for_an_exchange_and_readers_see_through_them(tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "_exchange", lambda *_: False)
    write(tmp_path / "c", 1)
    write(tmp_path / "c", 2)
    assert (os.listdir(tmp_path), value_at(tmp_path / "c")) == (["c"], 2)
    (tmp_path / "c").rename(tmp_path / ".c.replaced")  # as a kill between the two leaves it
    assert value_at(tmp_path / "c") == 2
    with pytest.raises(shardbook.CheckpointError, match="already exists"):
        write(tmp_path / "c", 3, overwrite=False)
    assert (os.listdir(tmp_path), value_at(tmp_path / "c")) == (["c"], 2)


def test_debris_is_cleared_and_a_live_writer_is_not(tmp_path):
    (tmp_path / ".c.0123abcd.staging").mkdir()
    live = begin_write(tmp_path / "c")
    write(tmp_path / "c", 1)
    assert sorted(os.listdir(tmp_path)) == [live.output.location.parent.name, "c"]
    with pytest.raises(shardbook.CheckpointError, match="already exists"):
        live.commit()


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
    import zlib

    write(tmp_path, 1, format)
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    del files["shardbook.json"]
    assert Manifest.read(locate(tmp_path)).files == {
        name: Digest(len(data), zlib.crc32(data)) for name, data in files.items()
    }
