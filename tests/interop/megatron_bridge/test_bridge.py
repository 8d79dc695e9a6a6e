"""Families that need Megatron-Bridge's own modules, against the real Bridge in both directions."""

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import same_bits
from drawn_models import TRAINABLE
from real_megatron import bridge
from tiny_models import eager_logits, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")

IDS = torch.arange(10, 40)[None]  # longer than any window below
# Bridge gives the norms after attention and MLP an epsilon of 1e-5, whatever the config says.
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 8, "rms_norm_eps": 1e-5}
TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
#: The fields of each config, then the TP and EP sizes.
MODELS = {
    "gemma": ({"head_dim": 8}, 2, 1),
    "gemma2": (GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}, 2, 1),
    "gemma3_text": (GEMMA | {"num_hidden_layers": 7, "rope_parameters": TWO_ROPES}, 2, 1),
    # Bridge's norms of queries and keys span all heads, which rules out TP and fewer key heads.
    "olmoe": ({"num_key_value_heads": 8, "num_experts": 4, "num_experts_per_tok": 2}, 1, 2),
    "gpt_oss": (
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 8}
        | {"max_position_embeddings": 131072},
        1,
        2,
    ),
}


@pytest.mark.parametrize("model_type", MODELS)
def test_bridges_model_gives_the_logits_of_transformers(model_type, tmp_path):
    fields, tp, ep = MODELS[model_type]
    source = save_model(tmp_path / "hf", model_type, **fields)
    shardbook.convert(source, tmp_path / "megatron", to="torch_dist")
    found = bridge().call("bridge.logits", tp * ep, tmp_path / "megatron", source, IDS, tp, ep)
    torch.testing.assert_close(found, eager_logits(source, IDS), rtol=0, atol=2e-5)


@pytest.mark.parametrize("model_type", MODELS)
def test_bridges_import_converts_back_with_no_options(model_type, tmp_path):
    source = save_model(tmp_path / "hf", model_type, torch.bfloat16, **MODELS[model_type][0])
    bridge().call("bridge.import_model", 1, source, tmp_path / "bridge")
    shardbook.convert(tmp_path / "bridge", tmp_path / "back", to="hf")
    expected, found = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "back"))
    assert found.keys() == expected.keys()
    assert [name for name in expected if not same_bits(found[name], expected[name])] == []
    torch.testing.assert_close(eager_logits(tmp_path / "back", IDS), eager_logits(source, IDS), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", [*TRAINABLE, "gemma", "gemma2", "gemma3_text", "olmoe"])
def test_bridge_builds_the_model_of_a_run_folder_from_its_run_config(name, tmp_path):
    source = save_model(tmp_path / "hf", name.partition("-")[0], **TRAINABLE.get(name) or MODELS[name][0])
    shardbook.convert(source, tmp_path / "run", to="megatron_lm")
    found = bridge().call("bridge.logits_by_run_config", 1, tmp_path / "run/release", IDS)
    torch.testing.assert_close(found, eager_logits(source, IDS), rtol=0, atol=2e-5)
