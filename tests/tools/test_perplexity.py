import inspect
import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import shardbook
from corpus import cases
from shardbook.errors import CheckpointError
from tiny_models import TRANSFORMERS, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(rotary_base|no tokenizer)")
TOKENS = torch.randint(50, (3, 64), generator=torch.Generator().manual_seed(0))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 16}
MODELS = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | SHORT, "head_dim": 16, "rope_theta": 500.0}),
    "tied_linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral_no_window": ("mistral", {"sliding_window": None}),
    "qwen2_yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    "qwen2_window": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
}


def write_tokens(path, tokens):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in tokens.tolist()))
    return path


def perplexity_of(logits, tokens):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).exp().item()


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_transformers_before_and_after_quantizing(name, tmp_path):
    if name == "qwen3" and TRANSFORMERS < (4, 51):
        pytest.skip("this transformers has no Qwen3")
    source = save_model(tmp_path / "source", MODELS[name][0], **MODELS[name][1])
    if name == "qwen2_window" and "layer_types" not in shardbook.open(source).config:
        pytest.skip("this transformers has one attention mask for all layers")
    shardbook.quantize(source, tmp_path / "q", algorithm="int8_wo", tp=4, pp=2)
    shardbook.convert(tmp_path / "q", tmp_path / "back", to="hf", dtype="float32")
    models = [load_model(folder) for folder in (source, tmp_path / "back")]
    for field in ("rope_parameters", "rope_scaling", "rms_norm_eps", "sliding_window", "layer_types", "eos_token_id"):
        assert getattr(models[1].config, field, None) == getattr(models[0].config, field, None), field
    before, after = (model(TOKENS).logits for model in models)
    assert torch.dist(before, after) < 0.02 * before.norm()

    report = shardbook.perplexity(tmp_path / "q", text=write_tokens(tmp_path / "t.jsonl", TOKENS), baseline=source)
    assert report.baseline_perplexity == pytest.approx(perplexity_of(before, TOKENS), rel=2e-6)
    assert report.perplexity == pytest.approx(perplexity_of(after, TOKENS), rel=2e-6)
    assert (report.windows, report.tokens, report.ratio) == (3, 189, report.perplexity / report.baseline_perplexity)


@pytest.mark.parametrize(
    "folder", [each for each in cases("nemo", "qnemo_*") if "mo013" not in each.name], ids=lambda folder: folder.name
)
def test_agrees_with_modelopts_fake_quantized_model(folder, tmp_path):
    reference, path = load_file(folder / "reference.safetensors"), next(folder.glob("checkpoint*"))
    tokens, logits = reference["input_ids"], reference["logits_fake_quant"]
    logits = functional.pad(logits, (0, shardbook.open(path).config["vocab_size"] - logits.shape[2]))
    report = shardbook.perplexity(path, text=write_tokens(tmp_path / "t.jsonl", tokens))
    # The exporter raises the KV cache's scale to 1 in the file, but the reference ran with the calibrated one.
    tolerance = 0.03 if "_kv_" in folder.name else 0.002
    assert report.perplexity == pytest.approx(perplexity_of(logits, tokens), rel=tolerance)


def test_the_kv_cache_is_rounded_as_it_is_stored(tmp_path):
    from transformers import DynamicCache

    class Fp8Cache(DynamicCache):
        def update(self, keys, values, *rest, **options):
            stored = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
            return super().update(*stored, *rest, **options)

    text = write_tokens(tmp_path / "t.jsonl", TOKENS.repeat(3, 1))
    shardbook.quantize(
        save_model(tmp_path / "a"), tmp_path / "q", algorithm="int8_wo", kv_cache="fp8", calibration=text
    )
    shardbook.convert(tmp_path / "q", tmp_path / "back", to="hf", dtype="float32")
    model = load_model(tmp_path / "back")
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    exact, cached = (perplexity_of(model(TOKENS, **{keyword: each}).logits, TOKENS) for each in (None, Fp8Cache()))
    assert abs(shardbook.perplexity(tmp_path / "q", text=text).perplexity - cached) < 0.1 * abs(exact - cached)


def test_a_qwen3_with_biases_is_refused_for_tensorrt_llm_only(tmp_path):
    pytest.importorskip("transformers.models.qwen3")
    source = save_model(tmp_path / "source", "qwen3", head_dim=4, attention_bias=True, num_hidden_layers=1)
    with pytest.raises(CheckpointError, match="Qwen3 has no bias in o_proj.* Use --to hf"):
        shardbook.quantize(source, tmp_path / "q", algorithm="int8_wo")
    shardbook.quantize(source, tmp_path / "q", algorithm="int8_wo", to="hf")
    report = shardbook.perplexity(tmp_path / "q", text=write_tokens(tmp_path / "t.jsonl", TOKENS))
    assert report.perplexity == pytest.approx(perplexity_of(load_model(source)(TOKENS).logits, TOKENS), rel=2e-3)


def test_other_architectures_and_absent_devices_are_refused(tmp_path):
    text = write_tokens(tmp_path / "t.jsonl", TOKENS)
    with pytest.raises(CheckpointError, match="'gpt2' model"):
        shardbook.perplexity(save_model(tmp_path / "gpt2", "gpt2"), text=text)
    with pytest.raises(CheckpointError, match="no device 'cuda:99'"):
        shardbook.perplexity(save_model(tmp_path / "llama"), text=text, device="cuda:99")
