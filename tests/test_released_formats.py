"""A checkpoint that a release wrote opens, whole, in every later one.

tests/data/written holds one of each format, and those files never change. When a writer's output changes, run this file
to add a folder beside them: ``python tests/test_released_formats.py NAME``.
"""

import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import case
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor
from tiny_models import load_model

WRITTEN = Path(__file__).parent / "data" / "written"
MODEL = case("nemo", "gpt_nemo2")
CONVERSIONS = {
    "hf": {"to": "hf", "max_shard_size": "6KB"},
    "torch_dist": {"to": "torch_dist"},
    "zarr": {"to": "zarr"},
    "run": {"to": "megatron_lm"},
    "sharded.nemo": {"to": "nemo"},
    "ranks.nemo": {"to": "nemo", "tp": 2, "pp": 2},
    "model.ckpt": {"to": "ckpt"},
    "torchtitan": {"to": "torchtitan"},
}
QUANTIZED = {"model.qnemo": {"tp": 2, "compress": True}, "compressed_tensors": {"to": "hf"}}
ADAPTER = case("adapters", "bridge_qwen3")
#: The folders whose release did not write a format yet.
BEFORE = {"run": ["first"]} | dict.fromkeys(["torchtitan", "compressed_tensors", "peft"], ("first", "second"))
TABLE = torch.arange(12.0).reshape(2, 6)
each_release = pytest.mark.parametrize("release", sorted(WRITTEN.glob("*/")), ids=lambda folder: folder.name)
pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")


def save_on_ranks(path, backend):
    rank = torch.distributed.get_rank()
    half = TABLE.chunk(2, 1)[rank]
    state = {
        "w": ShardedTensor.from_rank_offsets("w", half.bfloat16(), (1, rank, 2)),
        "m": ShardedTensor.from_rank_offsets_flat(
            "m", TABLE.flatten()[(flat := (slice(0, 5), slice(5, 12))[rank])], (2, 6), flattened_range=flat
        ),
        "o": ShardedObject("o", {"rank": rank}, (2,), (rank,)),
        "iteration": 7,
    }
    dist_checkpointing.save(state, path, (backend, 1))


def write_all(folder):
    with tempfile.TemporaryDirectory() as scratch:
        shardbook.convert(MODEL / "checkpoint", hf := f"{scratch}/hf", to="hf")
        for name, options in CONVERSIONS.items():
            shardbook.convert(hf, folder / name, **options)
        shardbook.convert(hf, folder / "model.safetensors", to="safetensors")
        for name, options in QUANTIZED.items():
            shardbook.quantize(hf, folder / name, algorithm="int8_wo", **options)
    shardbook.convert(ADAPTER / "checkpoint", folder / "peft", to="peft")
    for backend in ("torch_dist", "zarr"):
        shardbook.launch(save_on_ranks, 2, folder / f"saved_{backend}", backend)


def require_sound(release, name):
    if release.name in BEFORE.get(name, ()):
        pytest.skip("that release did not write this format")
    report = shardbook.verify(release / name)
    assert report.ok and not report.unchecked, str(report)


def test_there_is_a_release():
    assert list(WRITTEN.glob("*/hf"))


@each_release
@pytest.mark.parametrize("name", [*CONVERSIONS, *QUANTIZED, "model.safetensors"])
def test_models(release, name, tmp_path):
    require_sound(release, name)
    path = release / name
    if name != "model.safetensors":
        shardbook.convert(release / name, path := tmp_path / "hf", to="hf", dtype="bf16" if name in QUANTIZED else None)
    found = {key: tensor.read() for key, tensor in shardbook.open(path).tensors.items()}
    expected = load_file(MODEL / "hf_weights.safetensors")
    step = max(tensor.abs().max().item() for tensor in expected.values()) / 127
    torch.testing.assert_close(found, expected, rtol=0, atol=step if name in QUANTIZED else 0)


@each_release
def test_adapters(release, tmp_path):
    require_sound(release, "peft")
    shardbook.convert(ADAPTER / "base", tmp_path / "out", to="hf", adapter=release / "peft", dtype="float32")
    expected = load_file(ADAPTER / "logits.safetensors")
    assert torch.allclose(load_model(tmp_path / "out")(expected["input_ids"]).logits, expected["logits"], atol=1e-5)


@each_release
@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_collective_saves(release, backend):
    wanted = {key: ShardedTensor.from_rank_offsets(key, torch.zeros(2, 6)) for key in "wm"}
    loaded = dist_checkpointing.load(wanted, release / f"saved_{backend}")
    assert (loaded["w"].tolist(), loaded["m"].tolist(), loaded["iteration"]) == (TABLE.tolist(), TABLE.tolist(), 7)
    objects = shardbook.open(release / f"saved_{backend}").objects
    assert dict(objects) == {"o/shard_0_2": {"rank": 0}, "o/shard_1_2": {"rank": 1}}


if __name__ == "__main__":
    write_all(WRITTEN / sys.argv[1])
