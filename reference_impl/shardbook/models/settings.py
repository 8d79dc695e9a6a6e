"""A GPT's architecture as a dict of settings, whichever file it was read from.

Settings have Megatron Core's names where it has one.
"""

import math
from collections.abc import Callable
from typing import Any

from shardbook.errors import CheckpointError

Settings = dict[str, Any]
TIED, ZERO_CENTRED = "share_embeddings_and_output_weights", "layernorm_zero_centered_gamma"

#: The settings that only a model with experts uses, with the values that Megatron assumes.
_OF_EXPERTS: Settings = {
    "moe_layer_freq": None,  # a 1 for each layer that has experts and a 0 for the others; None if all have
    "moe_shared_expert_intermediate_size": None,
    "moe_shared_expert_gate": False,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_enable_expert_bias": False,
    "moe_router_topk_scaling_factor": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_apply_probs_on_input": False,
}
#: The sizes that only multi-latent attention uses.
_OF_LATENTS: Settings = dict.fromkeys(
    ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
)
#: What Megatron Core has no setting for. NeMo and Megatron-Bridge do it in a class of the family's own.
IN_CODE: Settings = {
    "apply_embedding_scaling": False,  # by the square root of the hidden size
    "post_layernorm": False,  # a norm after the attention and one after the MLP, besides those before them
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "rotary_base_local": None,  # for the layers with a window, whose RoPE is then never scaled
    "qk_norm_across_heads": False,
    "parallel_attention": False,  # the attention and the MLP both read the layer's input
    "new_decoder_architecture": False,  # and each has its own norm
}
#: The settings that change what a model computes, with the values that Megatron assumes. A family must say how it
#: stores or fixes each one that has another value, so nothing here can be lost unnoticed.
TRAITS: Settings = {
    "normalization": "LayerNorm",
    "activation": "gelu",
    "position_embedding_type": "learned_absolute",
    "add_bias_linear": True,
    "add_qkv_bias": False,  # true only if QKV alone has a bias
    TIED: True,
    "rope_scaling": None,
    "sliding_window": None,  # how many tokens a token sees, itself included
    "num_moe_experts": None,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "no_rope_freq": None,  # a 1 for each layer that has no RoPE and a 0 for the others
    "window_attn_skip_freq": None,  # a 1 for each layer that has the window and a 0 for the others; None if all have
    "qk_layernorm": False,
    "qk_l2_norm": False,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "normalize_attention_scores": True,
    "attention_type": "multihead",
    "attention_output_gate": False,
    "multi_latent_attention": False,
    "headscale": False,
    "transformer_block_type": "pre_ln",
    "apply_residual_connection_post_layernorm": False,
    "use_mup": False,
    "glu_linear_offset": 0.0,
    "activation_func_clamp_value": None,
    "moe_mlp_glu_interleave_size": None,
    "mtp_num_layers": None,
    **_OF_EXPERTS,
    **_OF_LATENTS,
    **IN_CODE,
}
#: The RoPE settings of YaRN, with the values that Megatron assumes.
YARN = {
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
}
REQUIRED = ("num_layers", "hidden_size", "num_attention_heads")
SIZES = (
    *REQUIRED,
    "ffn_hidden_size",
    "num_query_groups",
    "kv_channels",
    "max_position_embeddings",
    "vocab_size",
    "sliding_window",
    "num_moe_experts",
    "moe_router_topk",
    "moe_ffn_hidden_size",
)
NUMBERS = {"layernorm_epsilon": 1e-5, "rotary_base": 10000.0, "init_method_std": 0.02}
#: Sizes that may be 0, which means the same as None.
_OPTIONAL_SIZES = (
    *_OF_LATENTS,
    "mtp_num_layers",
    "moe_shared_expert_intermediate_size",
    "moe_router_num_groups",
    "moe_router_group_topk",
)
_MOST_MLPS = 1_000_000


def positive(name: str, value: Any) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise CheckpointError(f"Expected a positive number for {name}, found {value!r}.")


def whole(name: str, value: Any) -> int:
    if positive(name, value) % 1:
        raise CheckpointError(f"Expected a whole number for {name}, found {value!r}.")
    return int(float(value))


def completed(stated: Settings) -> Settings:
    """Check the settings' types and fill in their defaults.

    A setting that has no effect on this model is reset, so that two models compute the same when their settings agree.
    """
    settings = {**TRAITS, **NUMBERS, **dict.fromkeys(SIZES), ZERO_CENTRED: False, **stated}
    settings["num_moe_experts"] = settings["num_moe_experts"] or None
    settings |= {name: whole(name, settings[name]) for name in SIZES if settings[name] is not None or name in REQUIRED}
    settings |= {name: whole(name, settings[name]) if settings[name] else None for name in _OPTIONAL_SIZES}
    settings |= {name: positive(name, settings[name]) for name in NUMBERS}
    layers, experts = settings["num_layers"] + (settings["mtp_num_layers"] or 0), settings["num_moe_experts"] or 0
    if layers * max(experts, 1) > _MOST_MLPS:
        raise CheckpointError(
            f"The config asks for {layers:,} layers and {experts:,} experts, which is past the limit."
        )

    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    usual = {"ffn_hidden_size": 4 * hidden, "num_query_groups": heads, "kv_channels": hidden // heads}
    settings |= {name: value for name, value in usual.items() if settings[name] is None}
    if settings["multi_latent_attention"]:
        settings |= {"num_query_groups": heads, "kv_channels": settings["v_head_dim"]}
    else:
        settings |= _OF_LATENTS
    if heads % settings["num_query_groups"]:
        raise CheckpointError(f"{heads} attention heads do not divide into {settings['num_query_groups']} KV groups.")
    settings["add_qkv_bias"] = bool(settings["add_qkv_bias"]) and not settings["add_bias_linear"]
    settings |= _attention_settings(settings)
    if experts:
        return settings | _expert_settings(settings)
    return settings | _OF_EXPERTS | {"moe_ffn_hidden_size": None}


def _attention_settings(settings: Settings) -> Settings:
    def is_last(layer: int, step: int) -> bool:
        return (layer + 1) % step == 0

    found: Settings = {
        name: positive(name, settings[name]) if settings[name] else None
        for name in ("softmax_scale", "attn_logit_softcapping", "final_logit_softcapping", "rotary_base_local")
    }
    found["rotary_percent"] = positive("rotary_percent", settings["rotary_percent"])
    if scale := found["softmax_scale"]:  # it is computed in several ways, which differ in the last digit
        is_usual = not settings["multi_latent_attention"] and math.isclose(scale**-2, settings["kv_channels"])
        found["softmax_scale"] = None if is_usual else float(f"{scale:.12g}")
    windows = _pattern(settings, "window_attn_skip_freq", lambda layer, step: not is_last(layer, step))
    found["window_attn_skip_freq"] = windows if settings["sliding_window"] and not all(windows or ()) else None
    without_rope = settings["no_rope_freq"] and _pattern(settings, "no_rope_freq", is_last)
    found["no_rope_freq"] = without_rope if any(without_rope or ()) else None
    return found


def _expert_settings(settings: Settings) -> Settings:
    found: Settings = {
        "moe_router_topk": settings["moe_router_topk"] or 2,
        "moe_ffn_hidden_size": settings["moe_ffn_hidden_size"] or settings["ffn_hidden_size"],
        "moe_layer_freq": None,
    }
    if settings["moe_layer_freq"] != 1:
        found["moe_layer_freq"] = _pattern(settings, "moe_layer_freq", lambda layer, step: layer % step == 0)
    if settings["moe_router_group_topk"] in (None, settings["moe_router_num_groups"]):  # no group is ruled out
        found |= {"moe_router_num_groups": None, "moe_router_group_topk": None}
    factor = positive("moe_router_topk_scaling_factor", settings["moe_router_topk_scaling_factor"] or 1)
    found["moe_router_topk_scaling_factor"] = None if factor == 1 else factor
    if settings["moe_router_score_function"] == "sigmoid":
        found["moe_router_pre_softmax"] = False
    return found


def _pattern(settings: Settings, name: str, is_chosen: Callable[[int, int], bool]) -> list[int] | None:
    """A setting that chooses layers, as a list. Megatron also takes a step, whose meaning `is_chosen` gives."""
    value, layers = settings[name], settings["num_layers"]
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        step = whole(name, value)
        return [int(is_chosen(layer, step)) for layer in range(layers)]
    if len(value) != layers or any(each not in (0, 1) for each in value):
        raise CheckpointError(f"Expected a 0 or a 1 for each of {layers} layers in {name}, found {value}.")
    return list(map(int, value))


def with_one_width(settings: Settings) -> Settings:
    """Where every layer has experts, their width is the only one, and many configs call it the MLP's."""
    if settings["num_moe_experts"] and all(settings["moe_layer_freq"] or ()):
        return settings | {"ffn_hidden_size": settings["moe_ffn_hidden_size"], "moe_layer_freq": None}
    return settings


def with_yarn_in_full(settings: Settings) -> Settings:
    """Settings or a config, for comparing: the two YaRN fields that are often left out are filled in."""
    scaling = settings.get("rope_scaling")
    if not isinstance(scaling, dict) or scaling.get("rope_type") != "yarn":
        return settings
    usual = {name: scaling.get(name) or YARN[name] for name in ("beta_fast", "beta_slow")}
    return settings | {"rope_scaling": scaling | usual}


def differences(ours: Settings, theirs: Settings) -> list[str]:
    """The names of the settings that make two models compute different things from the same weights."""
    ours, theirs = (with_one_width(with_yarn_in_full(each)) for each in (ours, theirs))
    matters = dict.fromkeys([*TRAITS, *SIZES, "layernorm_epsilon"], True) | {
        "max_position_embeddings": False,
        "moe_router_topk": ours["num_moe_experts"],
        "rotary_base": ours["position_embedding_type"] == "rope",
    }
    return [name for name in matters if matters[name] and ours[name] != theirs[name]]


def every_layer(settings: Settings) -> list[int]:
    return list(range(settings["num_layers"]))


def expert_layers(settings: Settings) -> list[int]:
    pattern = settings["moe_layer_freq"]
    return [layer for layer in every_layer(settings) if settings["num_moe_experts"] and (not pattern or pattern[layer])]


def dense_layers(settings: Settings) -> list[int]:
    return sorted(set(every_layer(settings)) - set(expert_layers(settings)))


def window_layers(settings: Settings) -> list[int]:
    pattern = settings["window_attn_skip_freq"]
    return [layer for layer in every_layer(settings) if settings["sliding_window"] and (not pattern or pattern[layer])]


def prediction_layers(settings: Settings) -> list[int]:
    """The layers for multi-token prediction (MTP), numbered on from the decoder's, as Hugging Face numbers them."""
    return [settings["num_layers"] + index for index in range(settings["mtp_num_layers"] or 0)]


def is_top_1_with_softmax_last(settings: Settings) -> bool:
    """Whether the router takes the softmax of a single chosen expert, which Megatron's TransformerConfig refuses."""
    is_softmax_last = settings["moe_router_score_function"] == "softmax" and not settings["moe_router_pre_softmax"]
    return bool(settings["num_moe_experts"] and settings["moe_router_topk"] == 1 and is_softmax_last)
