"""Real Megatron loads the ``model_weights/`` of a sharded .nemo that we packed, unpacked as NeMo would."""

import json
import tarfile

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import case
from rank_layouts import assert_same
from real_megatron import megatron

SOURCE = case("nemo", "gpt_nemo2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    shardbook.convert(SOURCE / "checkpoint", folder / "ranks.nemo", to="nemo", tp=2, pp=2)
    shardbook.convert(folder / "ranks.nemo", folder / "sharded.nemo", to="nemo")
    shardbook.convert(SOURCE / "checkpoint", folder / "hf", to="hf")
    with tarfile.open(folder / "sharded.nemo") as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_megatron_loads_every_tensor(folder):
    tensors, _, objects = megatron().load(folder / "model_weights")
    expected = load_file(SOURCE / "expected.safetensors")
    assert_same(tensors, {name.replace("module.", "model.", 1): tensor for name, tensor in expected.items()})
    assert sum(".linear_" in key for key in objects) == 8  # the extra state of four linear layers, twice
    assert any("final_layernorm._extra_state" in key for key in objects)


def test_the_real_model_gives_the_reference_logits(folder):
    reference, config = (
        load_file(SOURCE / "logits.safetensors"),
        json.loads((folder / "hf" / "config.json").read_text()),
    )
    logits = megatron().logits(folder / "model_weights", config, reference["input_ids"], tp=2, prefix="model.")
    torch.testing.assert_close(logits, reference["logits"], rtol=0, atol=1e-4)
