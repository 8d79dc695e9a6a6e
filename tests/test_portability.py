"""What only Linux, or only a newer PyTorch, has is optional. Each is hidden here, and what macOS has is imitated."""

import ctypes
import errno
import fcntl
import json
import os
import subprocess
import sys
import types

import pytest
import torch

import shardbook
from damage import write
from shardbook.dist_checkpointing import ShardedTensor, load
from shardbook.storage import local, replacing

# Wide enough for a load of some columns to step over the others, and large enough to be written behind.
WHOLE = torch.arange(640 * 8192, dtype=torch.int32).reshape(640, 8192)


def replace(path, format="torch_dist"):
    for values in (-WHOLE[:1], WHOLE):
        write(path, {"w": values}, format, overwrite=True)
    assert os.listdir(path.parent) == [path.name] and shardbook.verify(path).ok
    assert torch.equal(shardbook.open(path).tensors["w"].read(), WHOLE)


def only_these_calls(monkeypatch, **calls):
    monkeypatch.setattr(replacing, "ctypes", types.SimpleNamespace(CDLL=lambda _: types.SimpleNamespace(**calls)))


@pytest.mark.parametrize("format", ["torch_dist", "safetensors"])
def test_with_every_linux_call_hidden(tmp_path, monkeypatch, format):
    only_these_calls(monkeypatch)
    monkeypatch.setattr(local, "_sync_file_range", None)
    monkeypatch.setattr(local, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(local, "mmap", None)
    monkeypatch.delattr(os, "preadv", raising=False)
    replace(tmp_path / "saved", format)
    assert torch.equal(shardbook.open(tmp_path / "saved").tensors["w"][:, 8:4000], WHOLE[:, 8:4000])
    if format == "torch_dist":
        columns = ShardedTensor.from_rank_offsets("w", torch.empty_like(WHOLE[:, :4096]), (1, 1, 2))
        loaded = load({"w": columns}, tmp_path / "saved", validate_access_integrity=False)
        assert torch.equal(loaded["w"], WHOLE[:, 4096:])


@pytest.mark.skipif(sys.platform != "linux", reason="imitates macOS with Linux's own call")
@pytest.mark.parametrize("file_system_can", [True, False])
def test_folders_are_exchanged_as_on_macos(tmp_path, monkeypatch, file_system_can):
    flags = []

    def renamex_np(first, second, flag):
        flags.append(flag)
        return ctypes.CDLL(None).renameat2(-100, first, -100, second, 2) if file_system_can else -1

    only_these_calls(monkeypatch, renamex_np=renamex_np)
    replace(tmp_path / "saved")
    assert flags == [2]  # RENAME_SWAP


@pytest.mark.parametrize("format", ["torch_dist", "safetensors"])
@pytest.mark.parametrize("file_system_can", [True, False])
def test_the_drives_cache_is_emptied_before_and_after_a_checkpoint_appears(
    tmp_path, monkeypatch, format, file_system_can
):
    was_there = []

    def control(descriptor, command):
        assert command == 51
        was_there.append((tmp_path / "saved").exists())
        if not file_system_can:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    write(tmp_path / "saved", {"w": torch.ones(2)}, format)
    assert (was_there[0], was_there[-1]) == (False, True)


def test_no_single_read_is_longer_than_macos_allows(tmp_path, monkeypatch):
    def preadv(descriptor, buffers, offset):
        if len(buffers[0]) >= 1 << 31:
            raise OSError(errno.EINVAL, "Invalid argument")
        return len(buffers[0])  # without touching the memory

    monkeypatch.setattr(os, "preadv", preadv, raising=False)
    (tmp_path / "file").touch()
    buffer = torch.empty(5 << 29, dtype=torch.uint8).numpy().data
    local.LocalLocation(tmp_path / "file").file().read_into(0, buffer)


def test_a_dtype_that_this_pytorch_lacks_is_refused_by_name(tmp_path):
    header = json.dumps({"scale": {"dtype": "F8_E8M0", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + b"\x7f")
    program = "import torch; vars(torch).pop('float8_e8m0fnu', None); import shardbook; shardbook.open('file')"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "has the dtype 'F8_E8M0', which needs PyTorch 2.7 or later" in done.stderr
    if hasattr(torch, "float8_e8m0fnu"):
        assert shardbook.open(tmp_path / "file").tensors["scale"].read().float().item() == 1
