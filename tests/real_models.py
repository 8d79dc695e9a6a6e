"""Models as other tools leave them, and comparing weights bit for bit."""

import json
import tarfile

import yaml
from safetensors.torch import load_file, save_file

import shardbook
from corpus import same_bits


def tensors_of(path):
    return {name: tensor.read() for name, tensor in shardbook.open(path).tensors.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []


def published(folder, path, change=lambda tensors: None, **fields):
    """The case as a Hugging Face folder, from the weights and the config that an independent mapping gave."""
    path.mkdir()
    tensors = load_file(folder / "hf_weights.safetensors")
    change(tensors)
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(json.loads((folder / "hf_config.json").read_text()) | fields))
    return path


def unpacked_nemo(source, folder, ours=False, **fields):
    """A .nemo of `source`, with no trace of who wrote it unless `ours`. A field that is None is removed."""
    shardbook.convert(source, folder.with_suffix(".nemo"), to="nemo", tp=1)
    with tarfile.open(folder.with_suffix(".nemo")) as tar:
        tar.extractall(folder, filter="data")
    (folder / "shardbook.json").unlink()
    config = yaml.safe_load((folder / "model_config.yaml").read_text()) | {"hf_config": None} | fields
    (folder / "model_config.yaml").write_text(yaml.safe_dump({k: v for k, v in config.items() if v is not None}))
    if ours:
        shardbook.convert(folder, folder := folder.with_name("repacked.nemo"), to="nemo", tp=1)
    return folder
