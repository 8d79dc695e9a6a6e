"""Each family's table against the real GPTModel, since two wrong mappings cancel in a round trip."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import cases
from real_megatron import gpt_logits
from tiny_models import DEEPSEEK_SIZES, eager_logits, edit_config, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")

IDS = torch.arange(10, 40)[None]  # longer than any window below
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GLM_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
GLM_EXPERTS |= {"num_nextn_predict_layers": 0, "routed_scaling_factor": 2.5}
#: A model_type, perhaps with a variant after a dash, and the fields of its config.
DENSE = {
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 6},
    "llama-3": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3},
        "max_position_embeddings": 65536,
    },
    "mistral": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 6},
    "gpt2": {},
    "gpt_bigcode-multi_query": {},
    "gpt_bigcode-multi_head": {"multi_query": False},
    "nemotron": {},
    "starcoder2": {"sliding_window": 8},
    "glm": {"head_dim": 8, "pad_token_id": 0},
    "phi3": {"sliding_window": 8, "pad_token_id": 0},
}
SPARSE = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 12},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 6, "norm_topk_prob": True},
    "qwen3_moe-dense_layers": QWEN_EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0, 2]},
    "qwen3_moe-sparse_step": QWEN_EXPERTS | {"num_hidden_layers": 6, "decoder_sparse_step": 3},
    "deepseek_v3": DEEPSEEK_SIZES,
    "glm4_moe": GLM_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe-air": GLM_EXPERTS | {"attention_bias": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 8}
    | {"max_position_embeddings": 131072},
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_judged(source, expected, ids, layouts, table=None):
    target = source.with_name("megatron")
    shardbook.convert(source, target, to="torch_dist", family=table)
    for spec, layout in layouts:
        found = gpt_logits(target, config_of(source), ids, spec, **layout)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5, msg=f"{spec}, {layout}: {{}}".format)


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_family_gives_the_logits_of_transformers(name, tmp_path):
    source = save_model(tmp_path / "hf", name.partition("-")[0], **DENSE[name])
    assert_judged(source, eager_logits(source, IDS), IDS, [("local", {"tp": 2}), ("te", {"tp": 2})])


@pytest.mark.parametrize("name", SPARSE)
def test_a_mixture_of_experts_gives_the_logits_of_transformers(name, tmp_path):
    source = save_model(tmp_path / "hf", name.partition("-")[0], **SPARSE[name])
    layouts = [("local", {"tp": 2}), ("te", {"ep": 2})]
    assert_judged(source, eager_logits(source, IDS), IDS, layouts)


def test_experts_load_under_the_other_layouts(tmp_path):
    source = save_model(tmp_path / "hf", "qwen2_moe", **SPARSE["qwen2_moe"])
    layouts = [("local", {"ep": 2, "pp": 2}), ("te", {"tp": 2, "ep": 2}), ("te", {"moe_grouped_gemm": False})]
    assert_judged(source, eager_logits(source, IDS), IDS, layouts)


@pytest.mark.parametrize(
    ("model_type", "fields", "layout"),
    [
        ("smollm3", {"pad_token_id": None, "no_rope_layer_interval": 2}, {"tp": 2}),
        (
            "dots1",
            GLM_EXPERTS
            | {"n_shared_experts": 1, "first_k_dense_replace": 1, "norm_topk_prob": True, "sliding_window": None},
            {"ep": 2},
        ),
    ],
)
def test_the_tables_of_the_guide(model_type, fields, layout, tmp_path):
    source = save_model(tmp_path / "hf", model_type, **fields)
    table = Path(__file__).parents[3] / f"docs/guide/tables/{model_type}.py"
    assert_judged(source, eager_logits(source, IDS), IDS, [("local", layout), ("te", layout)], table)


def test_kimi_k2_is_deepseek_v3_by_another_name(tmp_path):
    source = save_model(tmp_path / "hf", "deepseek_v3", **DEEPSEEK_SIZES | {"n_group": 1})
    expected = eager_logits(source, IDS)
    edit_config(source, model_type="kimi_k2")
    assert_judged(source, expected, IDS, [("local", {"ep": 2}), ("te", {"tp": 2})])


@pytest.mark.parametrize("case", cases("models", "deepseek_v3_*"), ids=lambda case: case.name)
def test_deepseek_with_yarn_and_multi_token_prediction(case, tmp_path):
    (tmp_path / "hf").mkdir()
    shutil.copy(case / "hf_config.json", tmp_path / "hf/config.json")
    shutil.copy(case / "hf_weights.safetensors", tmp_path / "hf/model.safetensors")
    reference = load_file(case / "logits.safetensors")
    assert_judged(tmp_path / "hf", reference["logits"], reference["input_ids"], [("local", {}), ("te", {"ep": 2})])


def test_the_window_of_a_nemo_file_is_the_one_that_megatron_needs(tmp_path):
    source = save_model(tmp_path / "hf", "mistral", **DENSE["mistral"])
    shardbook.convert(source, tmp_path / "model.nemo", to="nemo")
    window = tuple(shardbook.open(tmp_path / "model.nemo").config["window_size"])
    assert_judged(source, eager_logits(source, IDS), IDS, [("local", {"window_size": window})])
