"""NeMo 2.3.2's MegatronGPTModel restores a .nemo that we make from Hugging Face, and gives transformers' logits."""

import io

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

import shardbook
from real_megatron import PeerError, server
from shardbook.models.dialects import nemo
from tiny_models import eager_logits, edit_config, save_model

IDS = torch.arange(10, 40)[None]
TEXT = "the quick brown fox jumps over the lazy dog again and again"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GLM45 = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 2, "topk_group": 1}
GLM45 |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True}
MODELS = {
    "llama": ("llama", {"vocab_size": 51, "rms_norm_eps": 1e-2}),  # more rows than tokens, and they need padding
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 16, "tie_word_embeddings": True}),
    "odd_llama": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 5, "dtype": torch.bfloat16}),
    "qwen2": ("qwen2", {"dtype": torch.float16}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gpt2": ("gpt2", {}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "qwen3_partly_dense": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "glm4_moe": ("glm4_moe", GLM45 | {"head_dim": 8}),
    "gemma": ("gemma", {"head_dim": 8}),
    "nemotron": ("nemotron", {"head_dim": 8}),
    "starcoder2": ("starcoder2", {"sliding_window": 5}),
    "gpt_bigcode": ("gpt_bigcode", {}),
    "glm": ("glm", {"head_dim": 8}),
    "phi3": ("phi3", {"sliding_window": 5}),
}
LAYOUTS = {"sharded": {}, "tp1": {"tp": 1}, "tp2": {"tp": 2}, "pp2": {"pp": 2}}
CASES = [(name, layout) for layout in ("sharded", "tp2") for name in MODELS if (name, layout) != ("gpt_bigcode", "tp2")]
CASES += [(name, "tp1") for name in ("llama", "gpt2", "mixtral", "gpt_bigcode")]
CASES += [(name, "pp2") for name in ("llama", "gpt2", "glm4_moe")]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("pieces") / "tokenizer.model", io.BytesIO()
    options = {"vocab_size": 50, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT]), model_writer=model, **options)
    path.write_bytes(model.getvalue())
    return path


@pytest.fixture
def convert(tmp_path, pieces):
    def converted(model_type, fields, **layout):
        source = save_model(tmp_path / "hf", model_type, pad_token_id=None, num_hidden_layers=2, **fields)
        shardbook.convert(source, tmp_path / "model.nemo", to="nemo", tokenizer=pieces, **layout)
        return source, tmp_path / "model.nemo"

    return converted


def call(name, ranks, *args):
    return server("nemo_gpt", "engine", "nemo_gpt").call(f"nemo_gpt.{name}", ranks, *args)


def assert_same_logits(source, path, ranks=1, **changes):
    expected = eager_logits(source, IDS)
    found = call("logits", ranks, path, IDS, changes)[..., : expected.shape[-1]]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_nemo_gives_the_logits_of_transformers(name, layout, convert):
    assert_same_logits(*convert(*MODELS[name], **LAYOUTS[layout]), ranks=max(LAYOUTS[layout].values(), default=1))


@pytest.mark.parametrize(("name", "rows"), [("llama", 52), ("mixtral", None)])
def test_sharded_weights_load_at_another_size(name, rows, convert):
    assert_same_logits(*convert(*MODELS[name]), ranks=2, tensor_model_parallel_size=2, override_vocab_size=rows)


def test_nemo_builds_the_tokenizer(convert, pieces):
    expected = sentencepiece.SentencePieceProcessor(str(pieces)).encode(TEXT)
    assert call("token_ids", 1, convert("llama", {})[1], TEXT) == expected


@pytest.mark.parametrize(
    ("name", "layout", "changes", "message"),
    [
        ("llama", "sharded", {"optim": None}, "optim"),
        ("llama", "tp1", {"transformer_engine": None}, "Missing key"),
        ("mistral", "sharded", {"transformer_engine": None}, "Sliding Window Attention is only supported"),
        ("gpt2", "sharded", {"bias_activation_fusion": True}, "should be either gelu or swiglu"),
    ],
)
def test_nemo_stops_without_the_field(name, layout, changes, message, convert):
    with pytest.raises(PeerError, match=message):
        assert_same_logits(*convert(*MODELS[name], **LAYOUTS[layout]), **changes)


@pytest.mark.parametrize(("name", "field"), [("mistral", "window_size"), ("llama3", "scale_factor"), ("qwen3", "name")])
def test_nemo_computes_another_model_without_the_field(name, field, convert):
    with pytest.raises(AssertionError, match="not close"):
        assert_same_logits(*convert(*MODELS[name]), **{field: None})


def test_nemo_would_drop_the_gate_of_a_shared_expert(convert, monkeypatch):
    """This is why Qwen2-MoE is refused."""
    monkeypatch.setattr(nemo, "_NOT_IN_NEMO", "")
    with pytest.raises(AssertionError, match="not close"):
        assert_same_logits(*convert("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 12}))


@pytest.mark.parametrize("layout", ["sharded", "tp1"])
def test_nemo_passes_over_a_prediction_layer(layout, tmp_path, pieces):
    """GLM-4.5 is published with one, as a last layer, but transformers neither saves nor loads it."""
    source = save_model(tmp_path / "hf", "glm4_moe", num_hidden_layers=3, head_dim=8, **GLM45)
    edit_config(source, num_hidden_layers=2, num_nextn_predict_layers=1)
    file, shapes = source / "model.safetensors", {"enorm": 32, "hnorm": 32, "shared_head.norm": 32, "eh_proj": (32, 64)}
    weights = {name: each.clone() for name, each in load_file(file).items()}
    save_file(weights | {f"model.layers.2.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}, file)
    shardbook.convert(source, tmp_path / "model.nemo", to="nemo", tokenizer=pieces, **LAYOUTS[layout])
    assert any(".mtp." in name for name in shardbook.open(tmp_path / "model.nemo").tensors)
    save_file({name: each for name, each in weights.items() if ".layers.2." not in name}, file)
    assert_same_logits(source, tmp_path / "model.nemo")


def test_nemo_refuses_one_expert_for_each_token_as_we_warn(convert):
    with pytest.warns(match="moe_router_topk=1"):
        converted = convert("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 1})
    with pytest.raises(PeerError, match="pre-softmax"):
        assert_same_logits(*converted)


@pytest.mark.parametrize("layout", ["sharded", "tp2"])
def test_falcon_is_restored_but_its_layer_is_too_old_to_run(layout, convert):
    """tests/interop/megatron_falcon has its logits, on a megatron-core that is too old for NeMo's model class."""
    converted = convert("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, **LAYOUTS[layout])
    with pytest.raises(PeerError, match=r"FalconTransformerLayer.forward\(\) .* 'inference_context'"):
        assert_same_logits(*converted, ranks=LAYOUTS[layout].get("tp", 1))
