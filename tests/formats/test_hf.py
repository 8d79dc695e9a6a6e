"""Hugging Face folders, written here by safetensors and torch themselves."""

import json

import pytest
import torch
from safetensors.torch import save_file

import shardbook
from shardbook import CheckpointError
from shardbook.errors import DamagedCheckpointError
from shardbook.formats import hf, registry
from shardbook.storage.local import LocalSink

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.arange(4, dtype=torch.bfloat16)}


def model_folder(folder, suffix="safetensors", sharded=True):
    save, stem = (save_file, "model") if suffix == "safetensors" else (torch.save, "pytorch_model")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes(b'\xef\xbb\xbf{"model_type": "toy",\r\n "eps": 1e-5}')
    (folder / "tokenizer.json").write_text("{}")
    if not sharded:
        save(TENSORS, folder / f"{stem}.{suffix}")
        return folder
    files = {name: f"{stem}-0000{number}-of-00002.{suffix}" for number, name in enumerate(TENSORS, 1)}
    for name, file in files.items():
        save({name: TENSORS[name]}, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_every_arrangement_of_weights_opens(suffix, sharded, tmp_path):
    model = shardbook.open(f"{model_folder(tmp_path, suffix, sharded)}/")
    assert (model.format, model.config) == ("hf", {"model_type": "toy", "eps": 1e-5})
    assert list(model.artifacts) == ["tokenizer.json"]
    torch.testing.assert_close({name: each.read() for name, each in model.tensors.items()}, TENSORS, rtol=0, atol=0)


SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SECOND).unlink(), SECOND),
        (lambda folder: (folder / hf.INDEX).unlink(), "has shards but no"),
        (lambda folder: (folder / hf.INDEX).write_text('{"weight_map": []}'), "an index of shards"),
        (lambda folder: (folder / hf.INDEX).write_text('{"weight_map": {}}'), "lists no tensors"),
        (lambda folder: (folder / SECOND).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda folder: save_file({"c": torch.ones(1)}, folder / SECOND), "lists tensors that are not there: b"),
        (lambda folder: save_file(TENSORS, folder / SECOND), "so does another shard"),
    ],
)
def test_damage_is_named(damage, message, tmp_path):
    damage(model_folder(tmp_path))
    with pytest.raises(DamagedCheckpointError, match=message):
        shardbook.open(tmp_path)


def test_an_index_cannot_reach_outside_its_folder(tmp_path):
    save_file(TENSORS, tmp_path / "outside.safetensors")
    (model_folder(tmp_path / "model") / hf.INDEX).write_text('{"weight_map": {"a": "../outside.safetensors"}}')
    with pytest.raises(CheckpointError, match="points outside"):
        shardbook.open(tmp_path / "model")


def test_weights_that_do_not_read_back_are_not_committed(tmp_path, monkeypatch):
    source, finish = shardbook.open(model_folder(tmp_path / "model")), LocalSink._finish

    def lose_the_last_byte(sink):
        sink._file.seek(-1, 2)
        sink._file.write(b"\xff")
        finish(sink)

    monkeypatch.setattr(LocalSink, "_finish", lose_the_last_byte)
    with pytest.raises(CheckpointError, match="corrupt"):
        registry.write(source, tmp_path / "out", "hf")
    assert not (tmp_path / "out").exists()


def test_only_what_looks_like_a_hub_name_is_fetched(tmp_path, monkeypatch):
    asked = []

    def download(name, revision, **_):
        asked.append((name, revision))
        if name != "owner/model":
            raise OSError("404 Not Found")
        return str(model_folder(tmp_path / "snapshot"))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for path in ("runs/step_7", "model", "owner/model.nemo", "./owner/model", "a/b/c", "owner/model/"):
        with pytest.raises(CheckpointError, match=r"does not exist\.$"):
            shardbook.open(path)
    assert shardbook.open("owner/model@v2").format == "hf"
    with pytest.raises(CheckpointError, match="could not be fetched from the Hugging Face hub: 404"):
        shardbook.open("owner/typo")
    assert asked == [("owner/model", "v2"), ("owner/typo", None)]
