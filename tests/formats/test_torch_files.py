"""Our framing against PyTorch's, the standard library's and the safetensors library's."""

import io
import zipfile

import pytest
import safetensors
import safetensors.torch
import torch

import shardbook
from corpus import same_bits
from shardbook.checkpoint import Checkpoint
from shardbook.errors import DamagedCheckpointError
from shardbook.formats import registry
from shardbook.formats.torchfile.loading import torch_load
from shardbook.formats.torchfile.saving import tensor_framing, torch_bytes
from shardbook.storage import zip as zip_framing
from shardbook.storage.location import MemoryFile, locate
from shardbook.tensors import in_memory

BASE = torch.arange(24.0).view(4, 6)
TENSORS = {
    "plain": BASE,
    "view": BASE[1:, ::2].t(),
    "scalar": torch.tensor(3),
    "empty": torch.empty(0, 2),
    "bf16": BASE.bfloat16(),
    "bool": BASE > 3,
}
FP8 = {"fp8": BASE.to(torch.float8_e4m3fn)}


def saved(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


@pytest.mark.parametrize("zipped", [True, False])
def test_we_read_what_torch_writes(zipped):
    tensors = TENSORS | (FP8 if zipped else {})
    file = MemoryFile("file", saved(tensors | {"tied": BASE.detach()}, _use_new_zipfile_serialization=zipped))
    eager, lazy = torch_load(file), torch_load(file, lazy=True)
    assert all(same_bits(eager[key], tensors[key]) and same_bits(lazy[key].read(), tensors[key]) for key in tensors)
    assert lazy["tied"] is lazy["plain"]
    assert lazy["plain"].record.verified == zipped


def test_torch_reads_what_we_write():
    data = torch_bytes(TENSORS | FP8 | {"tied": BASE, "parameter": torch.nn.Parameter(BASE)})
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    loaded = torch.load(io.BytesIO(data), weights_only=True)
    assert all(same_bits(loaded[key], tensor) for key, tensor in (TENSORS | FP8).items())
    assert loaded["tied"] is loaded["plain"]
    assert isinstance(loaded["parameter"], torch.nn.Parameter)


def test_a_record_past_4_gib(tmp_path):
    size = zip_framing._NEEDS_ZIP64 + 9
    head, tail = tensor_framing((size,), torch.uint8)
    with open(tmp_path / "big.pt", "wb") as file:  # sparse, so it takes no room
        file.write(head)
        file.seek(size - 1, io.SEEK_CUR)
        file.write(b"\x07" + bytes(4).join(tail))
    assert torch.load(tmp_path / "big.pt", mmap=True)[-2:].tolist() == [0, 7]
    assert torch_load(locate(tmp_path / "big.pt").file(), lazy=True)[-2:].tolist() == [0, 7]


def test_switched_off_crcs_are_not_taken_for_damage():
    torch.serialization.set_crc32_options(False)
    try:
        lazy = torch_load(MemoryFile("file", saved(BASE)), lazy=True)
    finally:
        torch.serialization.set_crc32_options(True)
    assert lazy.record.crc is None
    assert torch.equal(lazy.read(), BASE)


@pytest.mark.parametrize(
    ("data", "phrase"),
    [(saved(BASE)[:-30], "cut short"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")],
    ids=["cut", "pointer"],
)
def test_bad_downloads_are_named(data, phrase):
    with pytest.raises(DamagedCheckpointError, match=phrase):
        torch_load(MemoryFile("file", data))


def test_safetensors_both_ways(tmp_path):
    tensors = TENSORS | FP8
    checkpoint = Checkpoint("memory", {key: in_memory(each) for key, each in tensors.items()}, notes={"from": "é"})
    registry.write(checkpoint, tmp_path / "ours", "safetensors")
    assert shardbook.open(tmp_path / "ours").notes == {"from": "é"}
    loaded = safetensors.torch.load_file(tmp_path / "ours")
    assert all(same_bits(loaded[key], tensors[key]) for key in tensors)
    # People edit weights and keep the metadata. Our checksums in it must not then be held against them.
    with safetensors.safe_open(tmp_path / "ours", "pt") as file:
        safetensors.torch.save_file(edited := loaded | {"plain": -BASE}, tmp_path / "theirs", file.metadata())
    opened = shardbook.open(tmp_path / "theirs")
    assert all(same_bits(opened.tensors[key].read(), edited[key]) for key in edited)
    data = (tmp_path / "ours").read_bytes()
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data.replace(b"[6,4]", b"[4,6]").replace(b"[4,6]", b"[6,4]")):
        (tmp_path / "ours").write_bytes(damaged)
        with pytest.raises(DamagedCheckpointError, match="CRC-32"):
            [tensor.read() for tensor in shardbook.open(tmp_path / "ours").tensors.values()]
