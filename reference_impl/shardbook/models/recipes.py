"""How Megatron-LM's trainer and Megatron-Bridge are told to build a model: the inverse of `record`.

Neither can build every model. What it cannot is found by reading the recipe back, as a checkpoint's record is read.
"""

import argparse
import itertools
import math
from typing import Any, NamedTuple

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.models.known_settings import changes_in
from shardbook.models.ledger import Ledger
from shardbook.models.record import read_settings, record_of
from shardbook.models.settings import (
    IN_CODE,
    NUMBERS,
    SIZES,
    TIED,
    TRAITS,
    YARN,
    ZERO_CENTRED,
    Settings,
    completed,
    differences,
    is_top_1_with_softmax_last,
)
from shardbook.text import command_lines

_SPELLED_APART = {"activation", "rope_scaling", "sliding_window", "max_position_embeddings", TIED}
_ONLY_IN_NEMO = {"normalize_attention_scores", "attention_type", "headscale", "transformer_block_type"}
#: The flags that are not just the argument's name, and those that switch an argument off.
_FLAGS = {"layernorm_epsilon": "--norm-epsilon", ZERO_CENTRED: "--apply-layernorm-1p"}
_OFF_FLAGS = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
_FUNCTIONS = {
    "swiglu": "torch.nn.functional.silu",
    "gelu": "torch.nn.functional.gelu",
    "geglu": "torch.nn.functional.gelu",
    "openai-gelu": "megatron.core.activations.fast_gelu",
    "openai-geglu": "megatron.core.activations.fast_gelu",
    "quick-geglu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
    "squared-relu": "megatron.core.activations.squared_relu",
}
_BRIDGE = "megatron.bridge.models."


class Recipe(NamedTuple):
    fields: dict[str, Any]
    #: The settings that the fields could not express, each as ``name=value``. With any, they build another model.
    lacks: list[str]


def _rope_in_full(settings: Settings) -> dict[str, Any]:
    """The RoPE scaling with what transformers assumes for YaRN's missing fields."""
    scaling = settings["rope_scaling"] or {}
    assumed = YARN | {"original_max_position_embeddings": settings["max_position_embeddings"], "truncate": True}
    stated = {name: value for name, value in scaling.items() if value is not None}
    return assumed | stated if scaling.get("rope_type") == "yarn" else stated


def _recipe(settings: Settings, fields: dict[str, Any], holder: Checkpoint) -> Recipe:
    record = record_of(holder)
    assert record is not None
    built = completed(read_settings(record.fields, Ledger()))
    wanted, built = (each | {"rope_scaling": _rope_in_full(each)} for each in (settings, built))
    lacks = [f"{name}={settings[name]!r}" for name in differences(wanted, built)]
    # TransformerConfig refuses these pairs.
    if is_top_1_with_softmax_last(settings):
        lacks.append("moe_router_topk=1 and no moe_router_pre_softmax")
    if wanted["rope_scaling"].get("rope_type") == "yarn" and settings["rotary_interleaved"]:
        lacks.append("YaRN and rotary_interleaved")
    return Recipe(fields, lacks or changes_in(record))


def _core_fields(settings: Settings) -> dict[str, Any]:
    """The fields that both spell as TransformerConfig does. Those at their default are left out."""
    names = [name for name in (*SIZES, *NUMBERS, *TRAITS) if name not in {*_SPELLED_APART, *_ONLY_IN_NEMO, *IN_CODE}]
    fields = {name: settings[name] for name in names if settings[name] != TRAITS.get(name)}
    fields[ZERO_CENTRED] = settings[ZERO_CENTRED]
    if not settings["num_moe_experts"]:
        fields.pop("moe_router_topk", None)
    if settings["position_embedding_type"] != "rope":
        del fields["rotary_base"]
    if window := settings["sliding_window"]:
        fields["window_size"] = (window - 1, 0)
    scaling = _rope_in_full(settings)
    kind, yarn = scaling.get("rope_type"), YARN | scaling
    if settings["multi_latent_attention"]:
        fields |= {"rope_type": "yarn" if kind else "rope", "rotary_scaling_factor": scaling.get("factor", 1.0)}
        fields |= {"q_lora_rank": settings["q_lora_rank"], **{name: yarn[name] for name in YARN}}
    elif kind == "yarn":
        fields |= {"position_embedding_type": "yarn", "yarn_rotary_scaling_factor": scaling.get("factor")}
        fields |= {f"yarn_{name}": yarn[name] for name in YARN}
        fields["yarn_correction_range_round_to_int"] = scaling["truncate"]
    elif kind == "linear":
        fields["seq_len_interpolation_factor"] = scaling.get("factor")
    elif kind == "llama3":
        fields |= {"rope_scaling": True, "rope_scaling_factor": scaling.get("factor")}
    return fields


def trainer_args(settings: Settings, rows: int) -> Recipe:
    """The ``args`` of Megatron-LM 0.19 for a model whose embedding has `rows` rows."""
    activation, core = settings["activation"], _core_fields(settings)
    renamed = {"num_moe_experts": "num_experts", "rope_scaling": "use_rope_scaling"}
    renamed |= {f"yarn_{name}": name for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
    has_no_flag = ("softmax_scale", "original_max_position_embeddings", "beta_fast", "beta_slow")
    args = {renamed.get(name, name): value for name, value in core.items() if name not in has_no_flag}
    if factor := args.pop("seq_len_interpolation_factor", None):
        args["rotary_seq_len_interpolation_factor"] = round(float(factor))
    args |= {
        "group_query_attention": settings["num_query_groups"] != settings["num_attention_heads"],
        "max_position_embeddings": settings["max_position_embeddings"],
        "padded_vocab_size": rows,
        "untie_embeddings_and_output_weights": not settings[TIED],
        **{flag: activation == flag.replace("_", "-") for flag in ("swiglu", "squared_relu", "quick_geglu")},
    }
    args.setdefault("yarn_original_max_position_embeddings", None)  # as in 0.19's own, which tells them from 0.12's
    if activation.endswith("gelu"):  # the kernel that adds the bias is the trainer's only way to GELU's approximation
        args["bias_gelu_fusion"] = activation == "openai-gelu" and settings["add_bias_linear"]
    holder = Checkpoint("", {}, {"args": argparse.Namespace(**args)})
    recipe = _recipe(settings, args, holder)
    if not math.isclose(settings["rotary_base"], round(settings["rotary_base"]), rel_tol=1e-6):
        recipe.lacks.append(f"rotary_base={settings['rotary_base']}")
    return recipe


def flags(args: dict[str, Any]) -> list[str]:
    """The command line that gives the trainer these `args`."""
    words = []
    for name, value in args.items():
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        if name == "num_query_groups" and not args["group_query_attention"]:
            continue
        if isinstance(value, bool):
            words += [flag] if value else [_OFF_FLAGS[name]] if name in _OFF_FLAGS else []
        elif value is not None:
            text = str(round(value) if name == "rotary_base" else value).replace(" ", "")
            words += [flag, text.strip("()")]
    return [word for word in words if word != "--bias-gelu-fusion"]  # it is on by default, and has no such flag


def flags_in_words(words: list[str]) -> list[str]:
    """The lines in which a report gives `flags`, with a warning if they are not enough."""
    lines = ["Megatron-LM builds this model with:", *(f"  {line}" for line in command_lines(words))] if words else []
    factor = dict(itertools.pairwise(words)).get("--rope-scaling-factor", 8)
    if float(factor) != 8:
        lines.append("The model builder of megatron-core 0.19.2 ignores --rope-scaling-factor and scales by 8.")
        lines.append(f"Check that your training script passes {factor} on to GPTModel.")
    return lines


def _function(name: str) -> dict[str, Any]:
    return {"_call_": False, "_target_": name}


def bridge_model(settings: Settings, dtype: torch.dtype) -> Recipe:
    """The ``model`` section of the run_config.yaml from which Megatron-Bridge 0.6 builds the model."""
    model: dict[str, Any] = {"_target_": f"{_BRIDGE}gpt_provider.GPTModelProvider"}
    # Bridge's classes have defaults of their own, so the usual settings are stated even where they are Megatron's.
    model |= {name: settings[name] for name in ("normalization", "position_embedding_type", "add_bias_linear", TIED)}
    model |= _core_fields(settings) | {
        "seq_length": settings["max_position_embeddings"],
        "activation_func": _function(_FUNCTIONS.get(settings["activation"], _FUNCTIONS["gelu"])),
        "gated_linear_unit": settings["activation"].endswith("glu"),
        "bias_activation_fusion": settings["activation"] == "quick-geglu",
        "params_dtype": _function(str(dtype)),
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    if "window_size" in model:
        model["window_size"] = list(model["window_size"])
    if settings["multi_latent_attention"]:
        model["_target_"] = f"{_BRIDGE}mla_provider.MLAModelProvider"
    if settings["qk_norm_across_heads"]:
        model["transformer_layer_spec"] = _function(f"{_BRIDGE}olmoe.olmoe_provider.olmoe_layer_spec")
    elif settings["moe_layer_freq"] or settings["multi_latent_attention"]:  # the default spec makes all layers alike
        spec = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
        model["transformer_layer_spec"] = {"_partial_": True, "_target_": spec, "use_transformer_engine": True}
    if settings["apply_embedding_scaling"]:
        model = _as_gemma(model, settings)
    return _recipe(settings, model, Checkpoint("", {}, config=model))


def _as_gemma(model: dict[str, Any], settings: Settings) -> dict[str, Any]:
    scale = settings["softmax_scale"] or settings["kv_channels"] ** -0.5
    generation, own = "", dict[str, Any]()
    if settings["rotary_base_local"]:
        windows = [*(model.pop("window_attn_skip_freq", None) or [1] * settings["num_layers"]), 0]
        generation = "3"
        own = {
            "rotary_base": [settings["rotary_base_local"], settings["rotary_base"]],
            "rope_scaling_factor": model.pop("seq_len_interpolation_factor", 1.0),
            "window_size": settings["sliding_window"],
            "interleaved_attn_pattern": [windows.index(0), 1],
            "softmax_scale": scale,
            "qk_layernorm": settings["qk_layernorm"],
        }
    elif settings["post_layernorm"]:
        model = {name: each for name, each in model.items() if name not in ("softmax_scale", "window_attn_skip_freq")}
        caps = {name: settings[name] for name in ("attn_logit_softcapping", "final_logit_softcapping")}
        generation, own = "2", {"query_pre_attn_scalar": round(scale**-2), **caps}
    return model | own | {"_target_": f"{_BRIDGE}gemma.gemma{generation}_provider.Gemma{generation}ModelProvider"}
