"""Megatron models in the spellings and settings that no corpus case has, built here by hand."""

from argparse import Namespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardbook import CheckpointError
from shardbook.checkpoint import Arrangement, Checkpoint, Dialect
from shardbook.formats import registry
from shardbook.models import LLAMA
from shardbook.models.model import Request
from shardbook.models.optimizer import optimizer_format, without_optimizer
from shardbook.models.parallel import split_rule
from shardbook.models.parts import BY_KV_GROUP
from shardbook.objects import Objects
from shardbook.tensors import in_memory
from shardbook.tools.convert.translation import as_hf, translated

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")

NEMO = {
    "num_layers": 2,
    "hidden_size": 8,
    "ffn_hidden_size": 6,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
    "encoder_seq_length": 128,
    "normalization": "rmsnorm",
    "activation": "fast-swiglu",
    "bias": False,
    "position_embedding_type": "rope",
    "mcore_gpt": True,
}
LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": (8,),
    "self_attention.linear_qkv.weight": (24, 8),
    "self_attention.linear_proj.weight": (8, 8),
    "mlp.linear_fc1.layer_norm_weight": (8,),
    "mlp.linear_fc1.weight": (12, 8),
    "mlp.linear_fc2.weight": (8, 6),
}


def llama_weights():
    torch.manual_seed(0)
    shapes = {"embedding.word_embeddings.weight": (16, 8), "decoder.final_layernorm.weight": (8,)}
    shapes |= {f"decoder.layers.{layer}.{name}": shape for layer in (0, 1) for name, shape in LAYER.items()}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def checkpoint_of(weights, config=NEMO, **fields):
    tensors = {name: in_memory(each) for name, each in weights.items()}
    return Checkpoint(
        "nemo", tensors, config=config, dialect=Dialect.NEMO, arrangement=Arrangement.STATE_DICT, **fields
    )


def for_format(checkpoint, to, **options):
    return translated(checkpoint, registry.targets()[to], Request(**options))


def exported(weights, config=NEMO, **fields):
    return {name: tensor.read() for name, tensor in as_hf(checkpoint_of(weights, config, **fields)).tensors.items()}


def stacked(weights):
    layers = {name: torch.stack([weights[f"decoder.layers.{layer}.{name}"] for layer in (0, 1)]) for name in LAYER}
    rest = {name: each for name, each in weights.items() if ".layers." not in name}
    return rest | {f"module.decoder.layers.{name}": each for name, each in layers.items()}


def singleton(weights):
    for name in [name for name in weights if name.endswith("fc1.weight")]:
        weights[f"{name}_w"], weights[f"{name}_v"] = weights.pop(name).chunk(2)
    return weights


def legacy(weights):
    names = {
        "decoder.": "encoder.",
        "self_attention.linear_qkv.layer_norm_": "input_norm.",
        "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
        "linear_qkv": "query_key_value",
        "linear_proj": "dense",
        "linear_fc1.weight_w": "dense_h_to_4h.weight",
        "linear_fc1.weight_v": "dense_h_to_4h_2.weight",
        "linear_fc2": "dense_4h_to_h",
    }
    result = {"model.word_embeddings.weight": weights["embedding.word_embeddings.weight"].clone()}
    for name, tensor in singleton(weights).items():
        for old, new in names.items():
            name = name.replace(old, new)
        result[f"model.language_model.{name}"] = tensor
    return result | {"model.language_model.rotary_pos_emb.inv_freq": torch.ones(2)}


@pytest.mark.parametrize("respell", [stacked, singleton, legacy])
def test_every_spelling_exports_alike(respell):
    torch.testing.assert_close(exported(respell(llama_weights())), exported(llama_weights()), rtol=0, atol=0)


def test_two_sources_for_one_weight_are_an_error():
    twice = llama_weights() | {"model.decoder.layers.1.mlp.linear_fc2.weight": torch.ones(8, 6)}
    with pytest.raises(CheckpointError, match="Both .* hold decoder.layers.1.mlp.linear_fc2.weight"):
        exported(twice)


def test_a_weight_that_no_row_claims_is_an_error():
    with pytest.raises(CheckpointError, match="it also has decoder.layers.0.adapter.weight"):
        exported(llama_weights() | {"decoder.layers.0.adapter.weight": torch.ones(2)})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"moe_mlp_glu_interleave_size": 32}, "moe_mlp_glu_interleave_size=32"),
        ({"rotary_percentage": 0.5, "qkv_bias": True}, "rotary_percent=0.5"),
        ({"rotary_interleaved": True, "bias": True}, "rotary_interleaved=True"),
        ({"transformer_block_type": "post_ln"}, "post_ln"),
        ({"activation": "fast-reglu"}, "activation='reglu'"),
        ({"qkv_bias": True, "window_size": [8, 0]}, "cannot have"),
        ({"window_size": [8, 8]}, "causal window_size"),
        ({"window_size": ["x", 0]}, "positive number"),
        ({"num_layers": 2.5}, "whole number"),
        ({"ffn_hidden_size": 12}, r"has the shape \(12, 8\), but the config makes it \(24, 8\)"),
        ({"vocab_size": 17}, "only 16 rows"),
        ({"share_embeddings_and_output_weights": False}, "it lacks output_layer.weight"),
    ],
)
def test_a_setting_that_would_change_the_answers_stops_the_export(fields, message):
    with pytest.raises(CheckpointError, match=message):
        exported(llama_weights(), NEMO | fields)


def test_nemo_fields_become_hugging_face_fields():
    fields = {
        "layernorm_epsilon": "1e-6",
        "rotary_base": 500000,
        "seq_len_interpolation_factor": 2,
        "kv_channels": None,
    }
    config = as_hf(checkpoint_of(llama_weights(), NEMO | fields)).config
    assert config == config | {
        "model_type": "llama",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 500000,
        "rope_scaling": {"rope_type": "linear", "factor": 2},
        "num_key_value_heads": 2,
        "head_dim": 4,
        "tie_word_embeddings": True,
    }


def test_megatron_arguments_become_hugging_face_fields():
    args = Namespace(
        **{name: NEMO[name] for name in ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")},
        swiglu=True,
        normalization="RMSNorm",
        add_bias_linear=False,
        position_embedding_type="rope",
        group_query_attention=False,
        num_query_groups=1,
        use_rope_scaling=True,
        rope_scaling_factor=32.0,
        vocab_size=13,
        padded_vocab_size=16,
        max_position_embeddings=64,
        seq_length=8,
    )
    model = as_hf(checkpoint_of(llama_weights(), {}, common={"args": args}))
    assert (model.config["num_key_value_heads"], model.config["max_position_embeddings"]) == (2, 64)
    assert (model.config["rope_scaling"]["rope_type"], model.config["rope_scaling"]["factor"]) == ("llama3", 32)
    assert model.tensors["model.embed_tokens.weight"].shape == (13, 8)


def test_gains_stored_minus_one_get_it_back():
    found, plain = exported(llama_weights(), NEMO | {"layernorm_zero_centered_gamma": True}), exported(llama_weights())
    torch.testing.assert_close(found, {name: each + ("norm" in name) for name, each in plain.items()}, rtol=0, atol=0)


def test_extra_state_follows_its_layer():
    state = {f"decoder.layers.{layer}.mlp.linear_fc1._extra_state": b"fp8 %d" % layer for layer in (0, 1)}
    sharded = for_format(checkpoint_of(llama_weights(), objects=Objects(state)), "torch_dist")
    assert len(sharded.objects) == 11  # two layers of four linear layers and an attention, and the last norm
    assert sharded.objects["decoder.layers.mlp.linear_fc1._extra_state/shard_1_2"] == b"fp8 1"
    regular = for_format(sharded, "nemo", tp=1)
    assert {name.removeprefix("model."): each for name, each in regular.objects.items() if each} == state


def test_a_model_with_no_family_can_still_be_repartitioned():
    result = for_format(checkpoint_of(llama_weights(), NEMO | {"headscale": True}), "nemo", tp=2, pp=2)
    assert (result.config["tensor_model_parallel_size"], result.config["headscale"]) == (2, True)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(groups=st.integers(1, 4), per_group=st.integers(1, 3), head=st.integers(1, 3))
def test_qkv_is_what_megatron_attention_splits(groups, per_group, head):
    sizes = {"num_query_groups": groups, "num_attention_heads": groups * per_group, "kv_channels": head}
    parts = [torch.randn(groups * heads * head, 2) for heads in (per_group, 1, 1)]
    fused = BY_KV_GROUP.interleave([in_memory(part) for part in parts], sizes, "qkv")
    by_group = fused.read().view(groups, -1, 2).split([per_group * head, head, head], dim=1)
    assert all(torch.equal(found.reshape(-1, 2), part) for found, part in zip(by_group, parts, strict=True))
    assert all(
        torch.equal(found.read(), part) for found, part in zip(BY_KV_GROUP.separate(fused, sizes), parts, strict=True)
    )


def test_a_row_also_fuses_its_weights_scales_and_lora_factors():
    (row,) = [each for each in LLAMA.weights if each.megatron.endswith("linear_qkv.weight")]
    sizes = {"num_query_groups": 2, "num_attention_heads": 4, "kv_channels": 4}
    factors, down = [torch.randn(rows, 3) for rows in (16, 8, 8)], torch.randn(3, 5)
    fused = row.fuse([in_memory(each @ down) for each in factors], sizes).read()
    torch.testing.assert_close(row.fuse(list(map(in_memory, factors)), sizes).read() @ down, fused)
    scales = in_memory(torch.tensor([0, 1, 10, 20, 2, 3, 11, 21]))  # one for each block of four rows
    assert [each.read().tolist() for each in row.unfuse(scales, sizes)] == [[0, 1, 2, 3], [10, 11], [20, 21]]


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("model.embedding.word_embeddings.weight", (0, 1)),
        ("model.embedding.position_embeddings.weight", None),
        ("decoder.layers.0.self_attention.linear_qkv.bias", (0, 1)),
        ("decoder.layers.0.self_attention.linear_proj.weight", (1, 1)),
        ("decoder.layers.0.self_attention.linear_proj.bias", None),
        ("decoder.layers.0.mlp.linear_fc1.bias", (0, 2)),
        ("decoder.layers.0.mlp.linear_fc1.layer_norm_weight", None),
        ("decoder.layers.0.mlp.experts.local_experts.3.linear_fc1.weight", (0, 2)),
        ("decoder.layers.0.mlp.router.weight", None),
        ("decoder.layers.12.self_attention.linear_kv_up_proj.weight", (0, 1)),
        ("optimizer.state.exp_avg.model.decoder.layers.3.self_attention.linear_q_up_proj.weight", (0, 1)),
        ("model.language_model.encoder.layers.0.mlp.dense_4h_to_h.weight", (1, 1)),
    ],
)
def test_split_rules(name, rule):
    assert split_rule(name, {}, {"swiglu": True}) == rule


@pytest.mark.parametrize(
    ("kind", "can_change"),
    [
        ("fully_reshardable", ("TP", "PP", "DP")),
        ("fully_sharded_model_space", ("TP", "PP", "DP")),
        ("fully_sharded_bucket_space", ("DP",)),
        ("dp_reshardable", ("DP",)),
        ("dp_zero_gather_scatter", ("DP",)),
        ("from_the_future", ()),
    ],
)
def test_optimizer_formats_are_named(kind, can_change):
    state = {"param_state_sharding_type": kind}
    for common in ({"optimizer": state}, {"optimizer": {0: state, 1: state}}, {"optimizer_states": [state]}):
        checkpoint = checkpoint_of(
            {"w": torch.ones(1), "chained_0.optimizer.state.exp_avg.w": torch.ones(1)}, common=common
        )
        assert (optimizer_format(checkpoint).name, optimizer_format(checkpoint).can_change) == (kind, can_change)
        assert list(without_optimizer(checkpoint).tensors) == ["w"]
        assert optimizer_format(without_optimizer(checkpoint)) is None
