"""torchtitan's names, against what its own Llama 3 and Qwen3 saved and computed."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardbook
from corpus import case
from shardbook import CheckpointError
from tiny_models import TRANSFORMERS, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(tokenizer|torch.distributed is)")
LLAMA = case("fsdp", "torchtitan_llama3")


def read_dcp(folder):
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.zeros(each.size) for key, each in stored.items()}
    dcp.load(state, checkpoint_id=folder)
    return state


@pytest.mark.parametrize("name", ["torchtitan_llama3", "torchtitan_qwen3"])
def test_its_save_gives_its_logits_and_comes_back_as_it_was(name, tmp_path):
    sample = case("fsdp", name)
    save, config = sample / "checkpoint/step-1", sample / "hf_config.json"
    shardbook.convert(save, tmp_path / "hf", to="hf", config=config)
    shardbook.convert(save, tmp_path / "megatron", to="megatron_lm", config=config)
    for source in ("hf", "megatron"):
        shardbook.convert(tmp_path / source, tmp_path / "back", to="torchtitan", overwrite=True)
        torch.testing.assert_close(read_dcp(tmp_path / "back"), read_dcp(save), rtol=0, atol=0)
    assert shardbook.open(tmp_path / "back").format == "dcp" and shardbook.verify(tmp_path / "back").ok
    assert shardbook.diff(tmp_path / "back", tmp_path / "hf").equal
    if TRANSFORMERS >= (5,) or name == "torchtitan_llama3":
        recorded = load_file(sample / "logits.safetensors")
        found = load_model(tmp_path / "hf")(recorded["input_ids"]).logits
        torch.testing.assert_close(found, recorded["logits"], atol=1e-5, rtol=0)


def converted(state, tmp_path, config=LLAMA / "hf_config.json"):
    torch.save(state, tmp_path / "state.pt")
    return shardbook.convert(tmp_path / "state.pt", tmp_path / "hf", to="hf", config=config)


def test_the_unfused_names_of_earlier_versions(tmp_path):
    state = read_dcp(LLAMA / "checkpoint/step-1")
    by_group = state.pop("layers.0.attention.qkv_linear.wqkv.weight").view(2, 16, 16).split([8, 4, 4], 1)
    state |= {
        f"layers.0.attention.w{kind}.weight": rows.reshape(-1, 16) for kind, rows in zip("qkv", by_group, strict=True)
    }
    gate, up = state.pop("layers.0.feed_forward.w13.weight")
    state |= {"layers.0.feed_forward.w1.weight": gate, "layers.0.feed_forward.w3.weight": up}
    state |= {"output.weight": state.pop("lm_head.weight"), "freqs_cis": torch.ones(2)}
    report = converted({"model": state, "ema": {name: each + 1 for name, each in state.items()}}, tmp_path)
    assert {"model.freqs_cis", "ema.norm.weight"} < set(
        report.dropped["tensors that torchtitan saved beside the model"]
    )
    assert shardbook.diff(tmp_path / "hf", LLAMA / "checkpoint/step-1").equal


@pytest.mark.parametrize(
    ("more", "fields", "message"),
    [
        ({}, {"num_key_value_heads": 4}, r"wqkv.weight has the shape \(32, 16\), but the config makes it \(48, 16\)"),
        ({}, {"model_type": "qwen3_moe"}, "only Llama 3 and the dense Qwen3 are known"),
        ({}, {"model_type": "qwen3"}, "it lacks .*q_norm"),
        ({"layers.0.attention.sinks": torch.ones(4)}, {}, "it also has .*attention.sinks"),
        ({"output.weight": torch.ones(17, 16)}, {}, "holds lm_head.weight twice"),
    ],
)
def test_a_save_that_does_not_fit_its_config(more, fields, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((LLAMA / "hf_config.json").read_text()) | fields))
    with pytest.raises(CheckpointError, match=message):
        converted(read_dcp(LLAMA / "checkpoint/step-1") | more, tmp_path, tmp_path / "config.json")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "qwen2"}, "not Qwen2"),
        ({"attention_bias": True, "mlp_bias": True}, "has no place for .*bias"),
        ({"hidden_act": "gelu"}, "uses SwiGLU"),
    ],
)
def test_models_that_torchtitan_cannot_build(fields, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        shardbook.convert(save_model(tmp_path / "hf", **fields), tmp_path / "out", to="torchtitan")
    assert not (tmp_path / "out").exists()


def test_its_own_names_need_no_config(tmp_path):
    shardbook.convert(LLAMA / "checkpoint/step-1", tmp_path / "half", to="torchtitan", dtype="bfloat16")
    rounded = {name: each.bfloat16().float() for name, each in read_dcp(LLAMA / "checkpoint/step-1").items()}
    torch.testing.assert_close(read_dcp(tmp_path / "half"), rounded, rtol=0, atol=0)
