"""Falcon's table against the layer that NeMo 1 defined for it, since megatron-core has no parallel attention."""

import json
import tarfile

import pytest
import torch
import yaml

import shardbook
from real_megatron import server
from tiny_models import eager_logits, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")

IDS = torch.arange(10, 40)[None]
GROUPED = {"new_decoder_architecture": True, "num_kv_heads": 2}
ONE_NORM = {"new_decoder_architecture": False, "parallel_attention": True}
TWO_NORMS = {"new_decoder_architecture": True, "parallel_attention": True}
#: Hugging Face's fields, NeMo's flags, and the TP size. This Megatron cannot split a single query group.
STYLES = {
    "7b": ({"multi_query": True}, ONE_NORM, 1),
    "40b": (GROUPED, TWO_NORMS, 2),
    "11b": (
        GROUPED | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 24, "tie_word_embeddings": False},
        ONE_NORM,
        2,
    ),
}
#: NeMo hands these from model_config.yaml to Megatron as they are.
PASSED_ON = """
    ffn_hidden_size hidden_size layernorm_epsilon num_attention_heads num_layers num_query_groups
    position_embedding_type share_embeddings_and_output_weights
"""


def assert_judged(path, source, prefix, tp, settings):
    config = json.loads((source / "config.json").read_text())
    nemo = server("megatron_falcon", "engine", "falcon")
    found = nemo.call("falcon.logits", tp, path, config, IDS, prefix, settings | {"tp": tp})
    torch.testing.assert_close(found, eager_logits(source, IDS), rtol=0, atol=1e-5)


@pytest.mark.parametrize("style", STYLES)
def test_nemos_layer_gives_the_logits_of_transformers(style, tmp_path):
    fields, flags, tp = STYLES[style]
    source = save_model(tmp_path / "hf", "falcon", **fields)
    shardbook.convert(source, tmp_path / "megatron", to="torch_dist")
    assert_judged(tmp_path / "megatron", source, "", tp, flags)


@pytest.mark.parametrize("style", STYLES)
def test_the_settings_and_weights_of_a_nemo_file_build_the_same_model(style, tmp_path):
    fields, _, tp = STYLES[style]
    source = save_model(tmp_path / "hf", "falcon", **fields)
    shardbook.convert(source, tmp_path / "model.nemo", to="nemo")
    with tarfile.open(tmp_path / "model.nemo") as archive:
        archive.extractall(tmp_path / "nemo", filter="data")
    config = yaml.safe_load((tmp_path / "nemo/model_config.yaml").read_text())
    assert (config["name"], config["mcore_gpt"]) == ("megatron_falcon_gpt", True)
    assert (config["activation"], config.get("openai_gelu", False)) == ("gelu", False)
    settings = {name: config[name] for name in PASSED_ON.split()} | config["mcore_customization_config"]
    settings |= {"add_bias_linear": config.get("bias", True), "rotary_base": config.get("rotary_base", 10000)}
    assert_judged(tmp_path / "nemo/model_weights", source, "model.", tp, settings)
