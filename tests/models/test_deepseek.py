"""DeepSeek-V3, the family that needs the most of a table: its variants, and what is refused."""

import pytest
import torch

import shardbook
from corpus import case
from real_models import assert_same, published, tensors_of
from shardbook import CheckpointError, convert
from shardbook.models.ledger import Ledger
from shardbook.models.record import read_settings
from tiny_models import DEEPSEEK_SIZES, TRANSFORMERS, edit_config, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
needs_transformers = pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="older versions lack DeepSeek-V3 or differ")
WITH_MTP = case("models", "deepseek_v3_mlm_te_mtp")


@needs_transformers
@pytest.mark.parametrize(
    "fields",
    [
        {"q_lora_rank": None},
        {"first_k_dense_replace": 0},
        {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
        {"n_shared_experts": 2, "tie_word_embeddings": True},
    ],
    ids=str,
)
def test_variants_return_unchanged(fields, tmp_path):
    source = save_model(tmp_path / "hf", "deepseek_v3", **DEEPSEEK_SIZES | fields)
    convert(source, tmp_path / "there", to="torch_dist")
    assert convert(tmp_path / "there", tmp_path / "back", to="hf").changed == {}
    assert_same(tensors_of(tmp_path / "back"), tensors_of(source))


@needs_transformers
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_shared_expert_of_no_width_is_none(tmp_path):
    source = save_model(tmp_path / "hf", "deepseek_v3", **DEEPSEEK_SIZES, n_shared_experts=0)
    assert len(convert(source, tmp_path / "there", to="torch_dist").dropped["empty tensors"]) == 9


@needs_transformers
def test_a_state_dict_with_fused_experts_is_taken_apart(tmp_path):
    source = save_model(tmp_path / "hf", "deepseek_v3", **DEEPSEEK_SIZES)
    torch.save(load_model(source).state_dict(), tmp_path / "state.pt")
    convert(tmp_path / "state.pt", tmp_path / "out", to="hf", config=source)
    assert_same(tensors_of(tmp_path / "out"), tensors_of(source))


def test_a_prediction_layer_that_transformers_did_not_save_is_switched_off(tmp_path):
    def remove(part):
        return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(part)]

    source = published(WITH_MTP, tmp_path / "hf", remove("model.layers.2."))
    assert convert(source, tmp_path / "out", to="torch_dist").changed == {"num_nextn_predict_layers": (1, 0)}
    with pytest.raises(CheckpointError, match="it lacks model.layers.2.enorm.weight"):
        convert(published(WITH_MTP, tmp_path / "part", remove("model.layers.2.enorm")), tmp_path / "x", to="zarr")


def test_the_prediction_layers_copies_are_dropped_only_if_they_are_copies(tmp_path):
    def repeat(tensors, shift=0):
        tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] + shift
        tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    report = convert(published(WITH_MTP, tmp_path / "hf", repeat), tmp_path / "out", to="torch_dist")
    assert report.dropped["a copy of lm_head.weight"] == ["model.layers.2.shared_head.head.weight"]
    with pytest.raises(CheckpointError, match="layers.2.embed_tokens.weight differs from model.embed_tokens.weight"):
        convert(published(WITH_MTP, tmp_path / "own", lambda each: repeat(each, 1)), tmp_path / "x", to="torch_dist")


def test_the_routers_bias_keeps_its_precision(tmp_path):
    convert(WITH_MTP / "checkpoint", tmp_path / "hf", to="hf", dtype="float16")
    precise = [name for name, each in tensors_of(tmp_path / "hf").items() if each.dtype != torch.float16]
    assert sorted(precise) == [f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in (1, 2)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts_per_tok": 3}, "ranks a group by its best 3 experts"),
        ({"num_experts_per_tok": 1, "n_group": 1}, "moe_router_topk=1"),
        ({"norm_topk_prob": False}, "norm_topk_prob=False"),
        ({"rope_interleave": False}, "rope_interleave=False"),
        ({"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "agree only on plain YaRN"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 2.0}}, "agree only on plain YaRN"),
        ({"first_k_dense_replace": 0}, "it lacks model.layers.0.mlp.gate.weight"),
        (
            {"kv_lora_rank": 8},
            r"kv_a_proj_with_mqa.weight has the shape \(14, 24\), but the config makes it \(12, 24\)",
        ),
    ],
)
def test_what_megatron_would_compute_differently_is_refused(fields, message, tmp_path):
    source = published(WITH_MTP, tmp_path / "hf")
    edit_config(source, **fields)
    with pytest.raises(CheckpointError, match=message):
        convert(source, tmp_path / "out", to="torch_dist")


def test_another_epsilon_is_remarked_on_and_nemo_is_refused(tmp_path):
    source = published(WITH_MTP, tmp_path / "hf", rms_norm_eps=1e-5)
    assert "always 1e-06 in transformers" in str(convert(source, tmp_path / "out", to="torch_dist"))
    with pytest.raises(CheckpointError, match="no NeMo 1 config for multi-latent attention"):
        convert(source, tmp_path / "out.nemo", to="nemo")


@pytest.mark.parametrize("shift", [0, 1])
def test_a_folder_that_stays_a_folder_keeps_the_prediction_layers_copies(shift, tmp_path):
    def repeat(tensors):
        tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] + shift

    source = published(WITH_MTP, tmp_path / "hf", repeat)
    convert(source, tmp_path / "out", to="hf", config=source)
    assert_same(tensors_of(tmp_path / "out"), tensors_of(source))
    assert not shardbook.verify(source).warnings


def test_a_ckpt_of_a_transformer_engine_run_converts_back(tmp_path):
    convert(WITH_MTP / "checkpoint", tmp_path / "model.ckpt", to="ckpt")
    convert(tmp_path / "model.ckpt", tmp_path / "hf", to="hf")
    assert_same(tensors_of(tmp_path / "hf"), tensors_of(WITH_MTP / "hf_weights.safetensors"))


@pytest.mark.parametrize(
    ("fields", "length", "is_noted"),
    [
        ({"max_position_embeddings": 4096}, 4096, False),
        ({"yarn_original_max_position_embeddings": None}, 4096, False),
        ({}, 4096, True),
        ({"_target_": "nemo.collections.llm.gpt.model.deepseek.DeepSeekV3Config"}, 163840, False),
    ],
)
def test_older_megatron_took_yarns_length_from_the_context(fields, length, is_noted):
    record = {"multi_latent_attention": True, "rotary_scaling_factor": 40, "mscale_all_dim": 1.0}
    settings = read_settings(record | {"max_position_embeddings": 163840} | fields, ledger := Ledger())
    assert (settings["rope_scaling"]["original_max_position_embeddings"], bool(ledger.notes)) == (length, is_noted)
