"""Tensors whose rows run across the stored ones."""

import random

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from shardbook.errors import DamagedCheckpointError
from shardbook.geometry import Box
from shardbook.storage.local import LocalFile
from shardbook.tensors import finish_checks


def saved(values, path):
    torch.save({"weight": values}, path)
    return shardbook.open(path).tensors["weight"]


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_axes_streams_the_same_blocks(seed, tmp_path):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 7, 90, 150]) for _ in range(rng.randint(2, 3))]
    values = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)
    stored, viewed = (rng.sample(range(len(shape)), len(shape)) for _ in range(2))
    lazy, values = saved(values.permute(stored), tmp_path / "a.pt").permute(*viewed), values.permute(stored)
    values, elements = values.permute(viewed), max(1, values.numel() // rng.choice([2, 9, 50]))
    boxes = []
    for box, block in lazy.blocks(4 * elements):
        assert block.is_contiguous() and torch.equal(block, values[box.slices])
        boxes.append(box)
    assert boxes == list(Box.whole(values.shape).blocks(elements))
    finish_checks([lazy])


@pytest.mark.parametrize("how", ["saved", "viewed", "averaged"])
def test_the_file_is_not_read_again_for_each_block(how, tmp_path, monkeypatch):
    values = torch.randn(96, 4096)
    lazy = saved(values if how == "viewed" else values.t(), tmp_path / "a.pt")
    requests, read_into, window = [], LocalFile.read_into, LocalFile.window
    monkeypatch.setattr(LocalFile, "read_into", lambda *args: requests.append(len(args[2])) or read_into(*args))
    monkeypatch.setattr(LocalFile, "window", lambda *args: requests.append(args[2]) or window(*args))
    source = shardbook.open(tmp_path / "a.pt").edit(tensors={"weight": lazy.permute(1, 0) if how == "viewed" else lazy})
    if how == "averaged":
        shardbook.average([source], tmp_path / "out", to="safetensors", max_memory="1MiB")
    else:
        shardbook.convert(source, tmp_path / "out", to="safetensors", max_memory="1MiB")
    assert torch.equal(load_file(tmp_path / "out")["weight"], values.t())
    assert sum(requests) < 2.5 * values.nbytes  # once for the values, and once for the checksum


def test_damage_is_still_found(tmp_path):
    saved(torch.ones(96, 4096).t(), path := tmp_path / "a.pt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match="CRC-32"):
        shardbook.convert(path, tmp_path / "out", to="safetensors", max_memory="1MiB")
    assert not shardbook.verify(path, max_memory="1MiB").ok
