"""A GPT's architecture in one vocabulary, read from any of Megatron's three spellings and written in NeMo's.

Settings have Megatron Core's names where it has one.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError

Settings = dict[str, Any]

#: The settings that change what a model computes, with the values that Megatron assumes. A family must say how it
#: stores or fixes each one that has another value, so nothing here can be lost unnoticed.
TRAITS: Settings = {
    "normalization": "LayerNorm",
    "activation": "gelu",
    "position_embedding_type": "learned_absolute",
    "add_bias_linear": True,
    "add_qkv_bias": False,  # true only if QKV alone has a bias
    "share_embeddings_and_output_weights": True,
    "grouped_query_attention": False,
    "custom_head_size": False,
    "rope_scaling": None,
    "sliding_window": None,
    "num_moe_experts": None,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "no_rope_freq": None,
    "window_attn_skip_freq": None,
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
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_router_group_topk": None,
    "moe_apply_probs_on_input": False,
}
_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads")
_COUNTS = (
    *_REQUIRED,
    "ffn_hidden_size",
    "num_query_groups",
    "kv_channels",
    "max_position_embeddings",
    "vocab_size",
    "sliding_window",
    "num_moe_experts",
    "moe_router_topk",
)
_NUMBERS = {"layernorm_epsilon": 1e-5, "rotary_base": 10000.0, "init_method_std": 0.02}

#: Each setting's name in NeMo 1, which is also read, where it is not Megatron Core's.
_NEMO_NAMES = {"add_bias_linear": "bias", "add_qkv_bias": "qkv_bias", "rotary_percent": "rotary_percentage"}
#: Further names to read, best first. A training length stands in for the context length only as a last resort.
_OTHER_NAMES = {
    "layernorm_epsilon": ("norm_epsilon",),
    "num_moe_experts": ("num_experts",),
    "rotary_base": ("rope_theta",),
    "vocab_size": ("unpadded_vocab_size",),
    "max_position_embeddings": ("encoder_seq_length", "seq_length"),
}
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
NEMO_TARGET = "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel"


class Stated(NamedTuple):
    """The architecture as a checkpoint spells it."""

    dialect: str  # "NeMo", "NeMo 2" or "Megatron-LM"
    fields: Mapping[str, Any]


def stated_by(checkpoint: Checkpoint) -> Stated | None:
    """Where the checkpoint describes a Megatron model, if it does."""
    args = checkpoint.common.get("args")
    candidates = {
        "NeMo": checkpoint.config if "model_type" not in checkpoint.config or "target" in checkpoint.config else None,
        "NeMo 2": checkpoint.config.get("config"),
        "Megatron-LM": getattr(args, "__dict__", args),
    }
    for dialect, fields in candidates.items():
        if isinstance(fields, Mapping) and all(name in fields for name in _REQUIRED):
            return Stated(dialect, fields)
    return None


def is_gated(fields: Mapping[str, Any]) -> bool:
    """Whether the first MLP weight holds gate rows and up rows, by a NeMo config or Megatron's arguments."""
    activation = str(fields.get("activation"))
    # With a plain GLU, a legacy NeMo model keeps the up rows in a weight of their own.
    fused = activation.startswith("fast-") or bool(fields.get("mcore_gpt"))
    flags = ("gated_linear_unit", "swiglu", "quick_geglu")
    return any(fields.get(flag) for flag in flags) or (fused and activation.endswith("glu"))


def read_settings(fields: Mapping[str, Any]) -> Settings:
    """The settings that `fields` state. Those that they leave out are left out."""
    settings = {}
    for setting in (*TRAITS, *_COUNTS, *_NUMBERS):
        names = (_NEMO_NAMES.get(setting, setting), setting, *_OTHER_NAMES.get(setting, ()))
        if values := [fields[name] for name in names if fields.get(name) not in (None, "???")]:
            settings[setting] = values[0]
    if "untie_embeddings_and_output_weights" in fields:
        settings["share_embeddings_and_output_weights"] = not fields["untie_embeddings_and_output_weights"]
    if "group_query_attention" in fields and not fields["group_query_attention"]:
        settings["num_query_groups"] = fields["num_attention_heads"]  # the argument's default, 1, is then unused
    if fields.get("use_rotary_position_embeddings"):
        settings["position_embedding_type"] = "rope"
    if fields.get("tokenizer_type") == "NullTokenizer":
        settings.pop("vocab_size", None)  # it may add a token of its own
    if "num_moe_experts" in settings and fields.get("moe_ffn_hidden_size"):
        settings["ffn_hidden_size"] = fields["moe_ffn_hidden_size"]
    norm = str(settings.get("normalization", "")).lower()
    if norm:
        settings["normalization"] = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}.get(norm.removesuffix("1p"), norm)
    settings["layernorm_zero_centered_gamma"] = norm == "layernorm1p" or any(
        fields.get(flag) for flag in ("layernorm_zero_centered_gamma", "apply_layernorm_1p")
    )
    found = {
        "activation": _activation(fields),
        "rope_scaling": _rope_scaling(fields),
        "sliding_window": _window(fields),
    }
    settings.pop("rope_scaling", None)
    return settings | {name: value for name, value in found.items() if value is not None}


def _activation(fields: Mapping[str, Any]) -> str | None:
    if function := fields.get("activation_func"):
        spelled = function.get("_target_") if isinstance(function, Mapping) else getattr(function, "name", function)
        name = str(spelled).rpartition(".")[2]
        if fields.get("gated_linear_unit"):
            name = {"silu": "swiglu", "gelu": "geglu"}.get(name, f"gated {name}")
    elif fields.get("activation"):
        name = str(fields["activation"]).removeprefix("fast-")
    elif flags := [flag for flag in ("swiglu", "squared_relu", "quick_geglu", "openai_gelu") if flag in fields]:
        name = next((flag for flag in flags if fields[flag]), "gelu")
    else:
        return None
    # The kernel that fuses GELU with a bias computes the tanh approximation.
    approximate = any(fields.get(flag) for flag in ("openai_gelu", "bias_gelu_fusion", "bias_activation_fusion"))
    return "openai-gelu" if name == "gelu" and approximate else name.replace("_", "-")


def _rope_scaling(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    if fields.get("scale_positional_embedding") or fields.get("use_rope_scaling") or "old_context_len" in fields:
        scaling = {name: fields.get(name, default) for name, default in _LLAMA3_ROPE.items()}
        scaling["original_max_position_embeddings"] = fields.get("old_context_len", 8192)
        factor = fields.get("scale_factor") or fields.get("rope_scaling_factor") or 8
        return {"rope_type": "llama3", "factor": _number("the RoPE scaling factor", factor), **scaling}
    factor = fields.get("seq_len_interpolation_factor") or fields.get("rotary_seq_len_interpolation_factor")
    return {"rope_type": "linear", "factor": _number("the RoPE scaling factor", factor)} if factor else None


def _window(fields: Mapping[str, Any]) -> Any:
    window = fields.get("window_size")
    if window is None:
        return None
    if not isinstance(window, list | tuple) or len(window) != 2 or window[1] != 0:
        raise CheckpointError(f"Expected a causal window_size such as [4096, 0], found {window!r}.")
    return None if window[0] == -1 else window[0]


def _number(name: str, value: Any) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise CheckpointError(f"Expected a positive number for {name}, found {value!r}.")


def completed(stated: Settings) -> Settings:
    """Settings with their defaults filled in and their types checked."""
    settings = {**TRAITS, **_NUMBERS, **stated}
    for name in _COUNTS:
        value = settings.setdefault(name, None)
        if value is not None or name in _REQUIRED:
            if _number(name, value) % 1:
                raise CheckpointError(f"Expected a whole number for {name}, found {value!r}.")
            settings[name] = int(float(value))
    settings.update({name: _number(name, settings[name]) for name in _NUMBERS})
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    usual = {"ffn_hidden_size": 4 * hidden, "num_query_groups": heads, "kv_channels": hidden // heads}
    settings.update({name: value for name, value in usual.items() if settings[name] is None})
    if heads % settings["num_query_groups"]:
        raise CheckpointError(f"{heads} attention heads do not divide into {settings['num_query_groups']} KV groups.")
    if settings["num_moe_experts"]:
        settings["moe_router_topk"] = settings["moe_router_topk"] or 2
    settings["add_qkv_bias"] = bool(settings["add_qkv_bias"]) and not settings["add_bias_linear"]
    settings["grouped_query_attention"] = settings["num_query_groups"] != heads
    settings["custom_head_size"] = settings["kv_channels"] * heads != hidden
    return settings


def axis_lengths(settings: Settings) -> dict[str, int]:
    """The length of each axis that `megatron.axes_of` names."""
    heads, groups, head = settings["num_attention_heads"], settings["num_query_groups"], settings["kv_channels"]
    gated = "glu" in settings["activation"] or settings["activation"].startswith("gated")
    return {
        "vocabulary": settings["vocab_size"],
        "positions": settings["max_position_embeddings"],
        "hidden": settings["hidden_size"],
        "head": head,
        "heads": heads * head,
        "qkv": (heads + 2 * groups) * head,
        "ffn": settings["ffn_hidden_size"],
        "fc1": settings["ffn_hidden_size"] * (2 if gated else 1),
        "experts": settings["num_moe_experts"],
    }


def nemo_config(settings: Settings) -> dict[str, Any]:
    """The config of a NeMo 1 MegatronGPTModel with these settings."""
    spelled_apart = ("vocab_size", "sliding_window", "rope_scaling", "grouped_query_attention", "custom_head_size")
    always = ("normalization", "activation", "position_embedding_type", "add_bias_linear", "rotary_percent")
    config: dict[str, Any] = {"mcore_gpt": True, "micro_batch_size": 1, "global_batch_size": 1}
    for name in (*_COUNTS, *_NUMBERS, *TRAITS):
        if name not in spelled_apart and (name in always or settings[name] != TRAITS.get(name)):
            config[_NEMO_NAMES.get(name, name)] = settings[name]
    activation = settings["activation"]
    config |= {
        "encoder_seq_length": settings["max_position_embeddings"],
        "share_embeddings_and_output_weights": settings["share_embeddings_and_output_weights"],
        "normalization": settings["normalization"].lower(),
        "activation": f"fast-{activation}" if activation.endswith("glu") else activation.removeprefix("openai-"),
        "openai_gelu": activation == "openai-gelu",
        "bias_activation_fusion": activation == "openai-gelu",
        "bias_dropout_add_fusion": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "ffn_dropout": 0.0,
    }
    if settings.get("layernorm_zero_centered_gamma"):
        config["layernorm_zero_centered_gamma"] = True
    if settings["sliding_window"]:
        config["window_size"] = [settings["sliding_window"], 0]
    return config | _nemo_rope(settings["rope_scaling"]) | {"target": NEMO_TARGET}


def _nemo_rope(scaling: Mapping[str, Any] | None) -> dict[str, Any]:
    if not scaling:
        return {}
    rest = {name: value for name, value in scaling.items() if name != "factor"}
    if rest == {"rope_type": "linear"}:
        return {"seq_len_interpolation_factor": _number("the RoPE scaling factor", scaling.get("factor"))}
    if rest == {"rope_type": "llama3", **_LLAMA3_ROPE}:
        return {"scale_positional_embedding": True, "scale_factor": scaling.get("factor", 8)}
    raise CheckpointError(
        f"A NeMo config cannot express the RoPE scaling {dict(scaling)}: it has only linear scaling and Llama 3's. "
        "Convert --to torch_dist, which keeps the Hugging Face config as it is."
    )
