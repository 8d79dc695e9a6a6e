"""Families as NeMo and Megatron-Bridge record them, where a class or a layer spec says what no setting does.

The fields are those that NeMo 2.3.2's converter scripts and NeMo 2.7.3's config classes give such a model.
"""

import json
import shutil

import pytest
import torch
import yaml

import shardbook
from corpus import case
from drawn_models import logits_of
from real_models import assert_same, tensors_of
from shardbook import CheckpointError, convert
from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.formats import registry
from shardbook.formats.writing import WriteOptions
from shardbook.tensors import in_memory
from tiny_models import TRANSFORMERS, save_model

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*tokenizer"),
    pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="older versions lack some of these families"),
]
SIZES = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 24, "num_attention_heads": 8, "num_query_groups": 2}
SIZES |= {"position_embedding_type": "rope", "layernorm_epsilon": 1e-6}
NEMO_1 = SIZES | {"mcore_gpt": True, "max_position_embeddings": 64, "bias": False, "normalization": "rmsnorm"}
NEMO_1 |= {"nemo_version": "2.0.0"}
NEMO_2 = SIZES | {"seq_length": 64, "add_bias_linear": False, "normalization": "RMSNorm", "gated_linear_unit": True}
MODULE = "nemo.collections.llm.gpt.model."
GEMMA_1 = NEMO_1 | {"activation": "fast-geglu", "openai_gelu": True, "apply_embedding_scaling": True, "kv_channels": 8}
GEMMA_2 = NEMO_2 | {"kv_channels": 8, "layernorm_zero_centered_gamma": True}
GEMMA_2 |= {"activation_func": {"_target_": "megatron.core.transformer.utils.openai_gelu"}}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 7}
UNTIED = {"share_embeddings_and_output_weights": False}
#: The model type, Hugging Face's fields, and NeMo's record. NeMo 2's has a `_target_`.
RECORDS = {
    "gemma in NeMo 1": ("gemma", {"head_dim": 8}, GEMMA_1),
    "gemma in NeMo 2": ("gemma", {"head_dim": 8}, GEMMA_2 | {"_target_": f"{MODULE}gemma.GemmaConfig2B"}),
    "gemma 2 in NeMo 1": (
        "gemma2",
        {"head_dim": 8, "sliding_window": 5, **CAPS},
        GEMMA_1
        | {"name": "megatron_gemma2", "mcore_customization_config": CAPS}
        | {"window_size": [5, 0], "layernorm_zero_centered_gamma": True},
    ),
    "gemma 2 in NeMo 2": (
        "gemma2",
        {"head_dim": 8, "sliding_window": 5, **CAPS},
        GEMMA_2
        | {"_target_": f"{MODULE}gemma2.Gemma2Config", "window_size": [5, 0], **CAPS}
        | {"transformer_layer_spec": {"_target_": f"{MODULE}gemma2.gemma2_layer_spec"}},
    ),
    "gemma 3 in NeMo 2": (
        "gemma3_text",
        {"head_dim": 8, "sliding_window": 5, "query_pre_attn_scalar": 8, "sliding_window_pattern": 3},
        GEMMA_2
        | {"_target_": f"{MODULE}gemma3.Gemma3Config1B", "window_size": 5, "interleaved_attn_pattern": [2, 1]}
        | {"rotary_base": [10000, 1000000], "rope_scaling_factor": 1.0, "is_vision_language": False}
        | {"activation_func": {"_target_": "torch._C._nn.gelu"}, "bias_activation_fusion": True},
    ),
    "mistral in NeMo 2": (
        "mistral",
        {"sliding_window": 5},
        NEMO_2
        | {"_target_": f"{MODULE}mistral.MistralConfig7B", "window_size": [5, 0], **UNTIED}
        | {"activation_func": {"_target_": "torch.nn.functional.silu"}},
    ),
    "phi-3 in NeMo 2": (
        "phi3",
        {"rms_norm_eps": 1e-6},
        NEMO_2
        | {"_target_": f"{MODULE}phi3mini.Phi3ConfigMini", **UNTIED}
        | {"activation_func": {"_target_": "torch.nn.functional.silu"}},
    ),
    "glm in NeMo 1": (
        "glm",
        {"head_dim": 4, "rms_norm_eps": 1e-6},
        NEMO_1
        | {"activation": "fast-swiglu", "qkv_bias": True, "rotary_percentage": 0.5, "rotary_interleaved": True}
        | UNTIED,
    ),
    "falcon in NeMo 1": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 24, "layer_norm_epsilon": 1e-6},
        NEMO_1
        | {"name": "megatron_falcon_gpt", "normalization": "layernorm", "activation": "gelu"}
        | {"mcore_customization_config": {"new_decoder_architecture": True, "parallel_attention": True}},
    ),
    "starcoder in NeMo 1": (
        "gpt_bigcode",
        {},
        {"mcore_gpt": True, "num_layers": 4, "hidden_size": 16, "num_attention_heads": 4, "num_query_groups": 1}
        | {"max_position_embeddings": 32, "activation": "gelu", "bias_activation_fusion": True},
    ),
}


def recorded(source, folder, record):
    """A folder with the weights of `source` and no config but `record`."""
    convert(source, folder.with_name("bare"), to="torch_dist")
    weights = tensors_of(folder.with_name("bare"))
    if "_target_" not in record and record.get("apply_embedding_scaling") and "name" not in record:
        weights = {name: each + ("norm" in name) for name, each in weights.items()}  # as NeMo 1's converter does
    config = {"config": record} if "_target_" in record else record
    tensors = {name: in_memory(each) for name, each in weights.items()}
    registry.write(
        Checkpoint(format="memory", tensors=tensors, config=config, dialect=Dialect.MEGATRON),
        folder,
        "torch_dist",
        WriteOptions(),
    )
    return folder


@pytest.mark.parametrize("name", RECORDS)
def test_nemos_record_alone_gives_the_model(name, tmp_path):
    model_type, fields, record = RECORDS[name]
    source = save_model(tmp_path / "hf", model_type, pad_token_id=None, **fields)
    report = convert(recorded(source, tmp_path / "nemo", record), tmp_path / "out", to="hf")
    assert shardbook.open(tmp_path / "out").config["model_type"] == model_type
    torch.testing.assert_close(logits_of(tmp_path / "out"), logits_of(source), rtol=0, atol=1e-5)
    assert not [note for note in report.notes if "not known" in note]
    assert any("second layer of each pair" in note for note in report.notes) == (model_type == "gemma2")


def edited_bridge_folder(name, folder, **fields):
    shutil.copytree(case("models", name) / "checkpoint", folder)
    path = folder / "iter_0000000/run_config.yaml"
    config = yaml.safe_load(path.read_text())
    path.write_text(yaml.safe_dump(config | {"model": config["model"] | fields}))
    return folder


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gemma3_bridge", {"is_vision_language": True}, "is_vision_language=True"),
        ("gemma3_bridge", {"rotary_base": 10000}, "the class .*Gemma3ModelProvider|causal window_size"),
        ("gemma3_bridge", {"seq_len_interpolation_factor": 2}, "the class .*Gemma3ModelProvider|causal window_size"),
        ("gemma_bridge", {"_target_": "megatron.bridge.models.gemma.gemma4_provider.Gemma4ModelProvider"}, "Gemma4"),
        ("gemma_bridge", {"qk_layernorm": True}, "The nearest, Gemma, cannot have qk_layernorm=True"),
        ("gpt_oss_bridge", {"activation_func_clamp_value": 5.0}, "GPT-OSS, cannot have activation_func_clamp_value=5"),
        ("qwen3_bridge", {"window_size": [7, 0]}, "The nearest, Qwen3, cannot have sliding_window=8"),
        ("qwen3_bridge", {"yarn_rotary_scaling_factor": 4.0}, "yarn_rotary_scaling_factor=4.0"),
    ],
)
def test_a_record_that_no_table_explains_is_refused(name, fields, message, tmp_path):
    source = edited_bridge_folder(name, tmp_path / "source", **fields)
    with pytest.raises(CheckpointError, match=message):
        convert(source, tmp_path / "out", to="hf")
    assert shardbook.inspect(source).model is None
    convert(source, tmp_path / "kept", to="torch_dist")
    assert_same(tensors_of(tmp_path / "kept"), tensors_of(source))


def test_yarn_that_scales_the_attention_in_its_own_way_says_so(tmp_path):
    """NeMo 2's GPT-OSS sets both mscales to 1, and Megatron then divides one by the other."""
    source = edited_bridge_folder("gpt_oss_bridge", tmp_path / "source", yarn_mscale=1.0, yarn_mscale_all_dim=1.0)
    assert "attention_factor" in str(convert(source, tmp_path / "out", to="hf"))
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"]["attention_factor"] == 1
