"""A flipped bit is caught, or changes nothing that is loaded."""

import collections
import random
import re
import struct
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardbook
from corpus import cases, same_bits
from damage import THOROUGH, WRITTEN_FORMATS, copy, files_of, flip, random_bit, stored, weights, write
from shardbook import CheckpointError, dist_checkpointing
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor

FLIPS = 1000 if THOROUGH else 40
VALUES = {f"layer{index}": torch.randn(32, 32, generator=torch.Generator().manual_seed(index)) for index in range(3)}


def sharded(rank=0, ranks=1, blank=False):
    state = {
        name: ShardedTensor.from_rank_offsets(name, values.chunk(ranks)[rank] * (not blank), (0, rank, ranks))
        for name, values in VALUES.items()
    }
    state["rng"] = ShardedObject("rng", None if blank else [7, 8, 9], (1,), (0,), replica_id=rank)
    return state if blank else state | {"iteration": 1234, "lr": 0.001}


def each_flip(path, count, seed, files=None):
    """Yield while one random bit is flipped. Half fall evenly on files, so that the small ones get their share."""
    chance, files = random.Random(seed), files or [file for file in files_of(path) if file.stat().st_size]
    for number in range(count):
        place = random_bit([chance.choice(files)] if number % 2 else files, chance)
        flip(*place)
        yield place
        flip(*place)


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_no_flip_loads_silently_wrong(tmp_path, backend):
    path = tmp_path / "saved"
    shardbook.launch(lambda: dist_checkpointing.save(sharded(torch.distributed.get_rank(), 2), path, (backend, 1)), 2)
    outcomes = collections.Counter()
    for place in each_flip(path, FLIPS, seed=0):
        try:
            assert not shardbook.verify(path).ok, place
        except CheckpointError:
            outcomes["verify refused to open"] += 1
        try:
            loaded = dist_checkpointing.load(sharded(blank=True), path)
        except CheckpointError:
            outcomes["load refused"] += 1
            continue
        assert all(same_bits(loaded.pop(name), values) for name, values in VALUES.items()), place
        assert loaded == {"rng": [7, 8, 9], "iteration": 1234, "lr": 0.001}, place
        outcomes["loaded right"] += 1
    print(backend, dict(outcomes))
    assert outcomes["load refused"] > FLIPS / 2 and shardbook.verify(path).ok


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorch_loads_the_same_flips_silently_wrong(tmp_path):
    dcp.save(VALUES, checkpoint_id=tmp_path)
    wrong, count = 0, 100 if THOROUGH else 4
    for place in each_flip(tmp_path, count, seed=0, files=list(tmp_path.glob("*.distcp"))):
        loaded = {name: torch.zeros_like(values) for name, values in VALUES.items()}
        try:
            dcp.load(loaded, checkpoint_id=tmp_path)
        except dcp.CheckpointException:
            continue
        if not all(same_bits(loaded[name], values) for name, values in VALUES.items()):
            wrong += 1
            assert not shardbook.verify(tmp_path).ok, place
    print(f"PyTorch loaded {wrong} of {count} silently wrong")
    assert wrong


def content(path):
    checkpoint = shardbook.open(path)
    tensors = {name: (each.dtype, each.read().tolist()) for name, each in checkpoint.tensors.items()}
    artifacts = {name: file.read_bytes() for name, file in checkpoint.artifacts.items()}
    return tensors, checkpoint.config, checkpoint.common, dict(checkpoint.objects), checkpoint.notes, artifacts


def quantized(folder):
    shardbook.quantize(stored(cases("nemo", "gpt_sharded_torch_dist")[0]), folder, algorithm="int8_wo", tp=2)
    return folder


@pytest.mark.parametrize("format", [*WRITTEN_FORMATS, "qnemo"])
def test_in_all_that_we_write_a_flip_is_reported_or_changes_nothing(tmp_path, format):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = tmp_path / "saved"
        quantized(path) if format == "qnemo" else write(path, weights(), format, notes={"source": "a run"})
        assert shardbook.verify(path).unchecked == ()
        expected = content(path)
        for place in each_flip(path, FLIPS if THOROUGH else 12, seed=1):
            try:
                report = shardbook.verify(path)
            except CheckpointError:
                continue
            assert not report.ok or content(path) == expected, place


def tensor_data(file):
    """The byte ranges of storages in the torch.save archives that `file` holds, found without our readers."""
    data = file.read_bytes()
    for header in re.finditer(rb"PK\x03\x04", data):
        name_length, extra_length = struct.unpack_from("<2H", data, header.start() + 26)
        start = header.start() + 30 + name_length + extra_length
        if re.fullmatch(rb".*/data/\d+", data[header.start() + 30 : start - extra_length]):
            ends = (start + match.start() for match in re.finditer(rb"PK\x07\x08", data[start:]))
            end = next((end for end in ends if struct.unpack_from("<I", data, end + 8)[0] == end - start), start)
            if end > start:
                yield file, start, end


WITH_CRCS = [
    folder
    for family in ("megatron", "nemo", "deepspeed")
    for folder in cases(family)
    if not re.search("zarr|qnemo|gzip|ckpt_run", folder.name)
]


@pytest.mark.parametrize("folder", WITH_CRCS, ids=lambda folder: folder.name)
def test_verify_catches_flips_in_the_tensor_data_of_real_checkpoints(tmp_path, folder):
    path, chance = copy(stored(folder), tmp_path), random.Random(2)
    ranges = [each for file in files_of(path) for each in tensor_data(file)]
    assert ranges
    # A CRC-32 sees any one flip in its range, so one flip in each range stands for all.
    for file, start, end in ranges if THOROUGH else chance.sample(ranges, 2):
        place = file, chance.randrange(start, end), chance.randrange(8)
        flip(*place)
        assert any(file.name in error for error in shardbook.verify(path).errors), place
        flip(*place)
    print(f"{len(ranges)} storages")
