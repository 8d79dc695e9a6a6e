"""Tiny random models, built and loaded by transformers itself."""

import json
from importlib.metadata import version

import torch
from packaging.version import Version

TRANSFORMERS = Version(version("transformers")).release
#: What transformers calls the dtype, in configs and as a keyword.
DTYPE = "dtype" if TRANSFORMERS >= (4, 56) else "torch_dtype"
_LLAMA_SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
DEEPSEEK_SIZES = {
    "num_key_value_heads": 8,
    "q_lora_rank": 12,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 2,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}
_GPT2_SIZES = {"vocab_size": 50, "n_embd": 16, "n_layer": 4, "n_head": 4, "n_positions": 32}


def save_model(folder, model_type="llama", dtype=torch.float32, **fields):
    """Save a model in which every weight, bias and gain is different."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = _GPT2_SIZES if model_type in ("gpt2", "gpt_bigcode") else _LLAMA_SIZES
    if TRANSFORMERS < (5,) and "rope_parameters" in fields:
        fields["rope_scaling"] = dict(fields.pop("rope_parameters"))
        fields["rope_theta"] = fields["rope_scaling"].pop("rope_theta")
    config = AutoConfig.for_model(model_type, **{**sizes, "bos_token_id": 1, "eos_token_id": 2, **fields})
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    expert_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")]
    for parameter in [*model.parameters(), *expert_biases]:
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.3
    model.to(dtype).save_pretrained(folder)
    return folder


def load_model(folder):
    """The model in float32. Every key must be there, with no other."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **{DTYPE: torch.float32})
    assert not any(report.values()), report
    for parameter in model.parameters():  # mapped from the file, its alignment would decide how sums are rounded
        parameter.data = parameter.data.clone()
    return model.eval().requires_grad_(False)


def eager_logits(folder, input_ids):
    """The logits with transformers' own attention. PyTorch's, its default, drops Gemma 2's cap on the scores."""
    model = load_model(folder)
    model.config._attn_implementation = "eager"
    return model(input_ids).logits


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
