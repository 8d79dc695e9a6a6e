"""Megatron's settings for the model that a Hugging Face config describes. This owes nothing to Shardbook's tables."""

import functools

from torch.nn import functional

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
_ACTIVATIONS = {
    "silu": functional.silu,
    "relu2": lambda x: functional.relu(x) ** 2,
    "gelu": functional.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}
_LAYER_NORM_AND_PLAIN_MLP = {"normalization": "LayerNorm", "gated_linear_unit": False}


def settings(hf):
    """One dict with the fields of TransformerConfig and the arguments of GPTModel. The default type is Llama."""
    return _FAMILIES[hf.get("model_type", "llama")](hf)


def _first(hf, *names):
    return next((hf[name] for name in names if hf.get(name) is not None), None)


def _rope(hf):
    """One dict from transformers 4's top-level fields or transformers 5's `rope_parameters`."""
    rope = {name: hf[name] for name in ("rope_theta", "partial_rotary_factor") if hf.get(name) is not None}
    rope |= _first(hf, "rope_parameters", "rope_scaling") or {}
    return rope | {"rope_type": _first(rope, "rope_type", "type") or "default"}


def _llama(hf):
    rope = _rope(hf)
    llama3 = {"rope_scaling": True, "rope_scaling_factor": rope.get("factor")}
    return {
        "num_layers": hf["num_hidden_layers"],
        "hidden_size": hf["hidden_size"],
        "ffn_hidden_size": hf["intermediate_size"],
        "num_attention_heads": hf["num_attention_heads"],
        "num_query_groups": hf["num_key_value_heads"],
        "kv_channels": hf.get("head_dim"),
        "normalization": "RMSNorm",
        "layernorm_epsilon": _first(hf, "rms_norm_eps", "norm_eps", "norm_epsilon"),
        "gated_linear_unit": True,
        "activation_func": _ACTIVATIONS[hf.get("hidden_act", "silu")],
        "add_bias_linear": bool(_first(hf, "mlp_bias", "use_bias")),
        "add_qkv_bias": bool(hf.get("attention_bias")),
        "max_sequence_length": hf["max_position_embeddings"],
        "share_embeddings_and_output_weights": hf.get("tie_word_embeddings", False),
        "position_embedding_type": "rope",
        "rotary_base": rope["rope_theta"],
        "rotary_percent": rope.get("partial_rotary_factor", 1.0),
        **(llama3 if rope["rope_type"] == "llama3" else {}),
    }


def _mistral(hf):
    return _llama(hf) | {"window_size": (hf["sliding_window"] - 1, 0) if hf.get("sliding_window") else None}


def _qwen2(hf):
    return _llama(hf) | {"add_qkv_bias": hf.get("qkv_bias", True)}


def _qwen3(hf):
    return _llama(hf) | {"qk_layernorm": True}


def _gpt2(hf):
    return _LAYER_NORM_AND_PLAIN_MLP | {
        "num_layers": hf["n_layer"],
        "hidden_size": hf["n_embd"],
        "ffn_hidden_size": hf.get("n_inner"),
        "num_attention_heads": hf["n_head"],
        "num_query_groups": 1 if hf.get("multi_query") else hf["n_head"],
        "layernorm_epsilon": hf["layer_norm_epsilon"],
        "activation_func": _ACTIVATIONS[hf["activation_function"]],
        "max_sequence_length": hf["n_positions"],
        "share_embeddings_and_output_weights": hf.get("tie_word_embeddings", True),
    }


def _falcon(hf):
    """NeMo's layer for Falcon has flags of its own besides."""
    groups = hf["num_kv_heads"] if hf["new_decoder_architecture"] else 1 if hf["multi_query"] else None
    as_llama = {"intermediate_size": hf["ffn_hidden_size"], "num_key_value_heads": groups, "use_bias": hf["bias"]}
    as_llama |= {"norm_eps": hf["layer_norm_epsilon"], "hidden_act": hf["activation"]}
    return _llama(hf | as_llama) | _LAYER_NORM_AND_PLAIN_MLP


def _experts(hf, sparse=lambda layer: True):
    pattern = [int(sparse(layer)) for layer in range(hf["num_hidden_layers"])]
    return {
        "num_moe_experts": _first(hf, "n_routed_experts", "num_experts", "num_local_experts"),
        "moe_router_topk": hf["num_experts_per_tok"],
        "moe_ffn_hidden_size": _first(hf, "moe_intermediate_size", "intermediate_size"),
        "moe_layer_freq": 1 if all(pattern) else pattern,  # a list gives each layer keys of its own
    }


def _qwen_experts(hf):
    step, dense = hf.get("decoder_sparse_step", 1), hf.get("mlp_only_layers") or ()
    experts = _experts(hf, lambda layer: layer not in dense and (layer + 1) % step == 0)
    return experts | {"moe_router_pre_softmax": not hf.get("norm_topk_prob")}


def _qwen2_moe(hf):
    shared = {"moe_shared_expert_intermediate_size": hf["shared_expert_intermediate_size"]}
    return _qwen2(hf) | _qwen_experts(hf) | shared | {"moe_shared_expert_gate": True}


def _deepseek_experts(hf):
    grouped = (hf.get("n_group") or 1) > 1
    return _experts(hf, lambda layer: layer >= hf["first_k_dense_replace"]) | {
        "moe_shared_expert_intermediate_size": hf["moe_intermediate_size"] * hf["n_shared_experts"] or None,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
        "moe_router_num_groups": hf["n_group"] if grouped else None,
        "moe_router_group_topk": hf["topk_group"] if grouped else None,
        "mtp_num_layers": hf.get("num_nextn_predict_layers") or None,
    }


def _deepseek_v3(hf):
    rope = _rope(hf)
    yarn = ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    attention = {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": hf["q_lora_rank"],
        "kv_lora_rank": hf["kv_lora_rank"],
        "qk_head_dim": hf["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": hf["qk_rope_head_dim"],
        "v_head_dim": hf["v_head_dim"],
        "kv_channels": hf["v_head_dim"],
        "rope_type": "yarn" if rope["rope_type"] == "yarn" else "rope",
        "rotary_scaling_factor": rope.get("factor", 1.0),
    }
    return _llama(hf) | _deepseek_experts(hf) | attention | {name: rope[name] for name in yarn if name in rope}


def _gpt_oss(hf):
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    rope = _rope(hf)
    own = {
        "add_bias_linear": True,
        "activation_func": quick_gelu,
        "activation_func_clamp_value": hf["swiglu_limit"],
        "glu_linear_offset": 1.0,
        "softmax_type": "learnable",
        "window_attn_skip_freq": 2,
        "position_embedding_type": "yarn",
        "yarn_rotary_scaling_factor": rope["factor"],
        "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
        "yarn_beta_fast": rope["beta_fast"],
        "yarn_beta_slow": rope["beta_slow"],
        "yarn_correction_range_round_to_int": rope["truncate"],
        "yarn_mscale": None,
        "yarn_mscale_all_dim": None,
    }
    return _mistral(hf) | _experts(hf) | own


_FAMILIES = {
    "deepseek_v3": _deepseek_v3,
    "dots1": lambda hf: _qwen3(hf) | _deepseek_experts(hf),
    "falcon": _falcon,
    "glm": lambda hf: _llama(hf) | {"rotary_interleaved": True},
    "glm4_moe": lambda hf: _llama(hf) | _deepseek_experts(hf) | {"qk_layernorm": hf.get("use_qk_norm", False)},
    "gpt2": _gpt2,
    "gpt_bigcode": _gpt2,
    "gpt_oss": _gpt_oss,
    "kimi_k2": _deepseek_v3,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": lambda hf: _mistral(hf) | _experts(hf),
    "nemotron": lambda hf: _llama(hf) | _LAYER_NORM_AND_PLAIN_MLP | {"layernorm_zero_centered_gamma": True},
    "phi3": _mistral,
    "qwen2": _qwen2,
    "qwen2_moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3_moe": lambda hf: _qwen3(hf) | _qwen_experts(hf),
    "smollm3": lambda hf: _llama(hf) | {"no_rope_freq": [1 - rotates for rotates in hf["no_rope_layers"]]},
    "starcoder2": lambda hf: _mistral(hf) | _LAYER_NORM_AND_PLAIN_MLP,
}
