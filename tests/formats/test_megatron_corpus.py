"""Checkpoints that real Megatron and PyTorch wrote, against the values they were written from."""

import argparse
import hashlib
import io
import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardbook
from corpus import case, cases, same_bits
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing.serialization import load_sharded_metadata
from shardbook.errors import DamagedCheckpointError
from shardbook.formats import registry
from shardbook.storage.unpickle import Placeholder

each_case = pytest.mark.parametrize("folder", cases("megatron"), ids=lambda folder: folder.name)


def assert_matches(value, tagged):
    """Compare with the tagged JSON in which about.json records Python values."""
    kind = tagged.get("$type") if isinstance(tagged, dict) else None
    if kind == "enum":
        name = value.name if isinstance(value, Placeholder) else f"{type(value).__module__}.{type(value).__name__}"
        assert (name, value.args[0] if isinstance(value, Placeholder) else value.value) == (
            tagged["class"],
            tagged["value"],
        )
    elif kind in ("tensor", "ndarray", "BytesIO"):
        assert isinstance(value, {"tensor": torch.Tensor, "ndarray": np.ndarray, "BytesIO": io.BytesIO}[kind])
        raw = value.getvalue() if kind == "BytesIO" else value
        raw = value.flatten().view(torch.uint8).numpy() if kind == "tensor" else raw
        assert hashlib.sha256(raw).hexdigest() == tagged["sha256"]
    elif kind == "Namespace":
        assert isinstance(value, argparse.Namespace)
        assert_matches(vars(value), tagged["fields"])
    elif kind == "long_int_tuple":
        assert (len(value), sum(value)) == (tagged["len"], tagged["sum"])
    elif kind == "dtype":
        assert str(value) == tagged["name"]
    elif kind == "dict":
        assert_matches([list(item) for item in value.items()], tagged["items"])
    elif kind == "tuple":
        assert isinstance(value, tuple)
        assert_matches(list(value), tagged["items"])
    elif isinstance(tagged, dict):
        assert kind is None
        assert set(value) == set(tagged)
        for key in tagged:
            assert_matches(value[key], tagged[key])
    elif isinstance(tagged, list):
        for inner, expected in zip(value, tagged, strict=True):
            assert_matches(inner, expected)
    else:
        assert (type(value), value) == (type(tagged), tagged)


def assert_whole(checkpoint, folder):
    expected, about = load_file(folder / "expected.safetensors"), json.loads((folder / "about.json").read_text())
    assert checkpoint.tensors.keys() == expected.keys()
    assert [key for key in expected if not same_bits(checkpoint.tensors[key].read(), expected[key])] == []
    assert_matches(checkpoint.common, about.get("common_state", {}))
    assert_matches(dict(checkpoint.objects), about.get("sharded_objects") or about.get("bytes_items", {}))


@each_case
def test_opens_bit_for_bit_and_survives_rewriting(folder, tmp_path):
    opened = shardbook.open(folder / "checkpoint")
    assert_whole(opened, folder)
    registry.write(opened, tmp_path / "torch_dist", "torch_dist")
    assert_whole(shardbook.open(tmp_path / "torch_dist"), folder)
    if opened.format != "dcp" and "as_float8_e4m3fn" not in opened.tensors:
        registry.write(opened, tmp_path / "zarr", "zarr")
        assert_whole(shardbook.open(tmp_path / "zarr"), folder)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_every_case_loads_on_any_number_of_ranks(world):
    def load_all(folders):
        import warnings

        warnings.simplefilter("ignore")
        rank, wrong = dist.get_rank(), []
        for folder in folders:
            wanted, parts = {}, {}
            for key, full in load_file(folder / "expected.safetensors").items():
                offset, part, replica = [0] * full.ndim, full, rank
                if full.ndim:
                    offset[-1], stop = (full.shape[-1] * each // world for each in (rank, rank + 1))
                    part, replica = full[..., offset[-1] : stop], 0
                wanted[key] = dc.ShardedTensor(key, None, full.dtype, part.shape, full.shape, offset, None, replica)
                parts[key] = part
            listed = load_sharded_metadata(folder / "checkpoint").items()
            objects = {name: each for name, each in listed if isinstance(each, dc.ShardedObject)}
            for each in objects.values():
                each.replica_id = rank
            loaded = dc.load({"tensors": wanted, "objects": objects}, folder / "checkpoint", strict="raise_all")
            wrong += [(folder.name, key) for key in parts if not same_bits(loaded["tensors"][key], parts[key])]
            about = json.loads((folder / "about.json").read_text())
            assert_matches(loaded.get("objects", {}), about.get("sharded_objects") or about.get("bytes_items", {}))
        return wrong

    assert shardbook.launch(load_all, world, cases("megatron")) == [[]] * world


@pytest.mark.parametrize(
    ("name", "victim", "phrase"),
    [
        ("mcore012_zarr_mixed", "rows/1.0", r"rows/1.0 is missing; it holds \[3:6, 0:5\] of 'rows'"),
        ("mcore012_zarr_mixed", "rows/.zarray", "rows/.zarray is missing"),
        ("mcore012_zarr_mixed", "metadata.json", "unfinished"),
        ("mcore012_torch_dist_mixed", "metadata.json", "unfinished"),
        ("mcore019_torch_dist_mixed", "metadata.json", "unfinished"),
        ("mcore012_torch_dist_mixed", "common.pt", "common.pt is missing"),
        ("mcore019_torch_dist_mixed", "__2_0.distcp", "__2_0.distcp is missing; it holds part of"),
    ],
)
def test_a_missing_file_is_named(tmp_path, name, victim, phrase):
    folder = shutil.copytree(case("megatron", name) / "checkpoint", tmp_path / "c")
    (folder / victim).unlink()
    with pytest.raises(DamagedCheckpointError, match=phrase):
        shardbook.open(folder)


@pytest.mark.parametrize("part", ["common.pt", "__0_0.distcp", ".metadata", "metadata.json"])
def test_a_file_inside_names_its_checkpoint(part):
    with pytest.raises(shardbook.CheckpointError, match=r"is part of the torch_dist checkpoint .*checkpoint\."):
        shardbook.open(case("megatron", "mcore012_torch_dist_mixed") / "checkpoint" / part)


def test_a_data_file_outside_the_checkpoint_is_refused(tmp_path):
    folder = shutil.copytree(case("megatron", "mcore019_torch_dist_mixed") / "checkpoint", tmp_path / "c")
    (folder / "__0_0.distcp").rename(tmp_path / "_0.distcp")
    (folder / ".metadata").write_bytes((folder / ".metadata").read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    with pytest.raises(shardbook.CheckpointError, match="points outside"):
        shardbook.open(folder)
