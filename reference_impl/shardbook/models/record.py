"""A Megatron checkpoint's own record of its architecture, which each framework keeps and spells in its own way."""

import contextlib
import enum
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.models.ledger import Ledger
from shardbook.models.settings import (
    NUMBERS,
    REQUIRED,
    SIZES,
    TIED,
    TRAITS,
    YARN,
    ZERO_CENTRED,
    Settings,
    positive,
    whole,
)
from shardbook.models.table import Family
from shardbook.models.tables import all_families

Fields = Mapping[str, Any]

#: Each setting's name in NeMo 1, where it is not Megatron Core's.
NEMO_NAMES = {"add_bias_linear": "bias", "add_qkv_bias": "qkv_bias", "rotary_percent": "rotary_percentage"}
#: Further names to read, best first. A training length stands in for the context length only as a last resort.
_OTHER_NAMES = {
    "layernorm_epsilon": ("norm_epsilon",),
    "num_moe_experts": ("num_experts",),
    "rotary_base": ("rope_theta",),
    "vocab_size": ("unpadded_vocab_size", "override_vocab_size"),
    "max_position_embeddings": ("encoder_seq_length", "seq_length"),
}
#: The settings for which a record's None means something: that there is no such thing, or that it has its usual size.
_MAY_BE_NONE = {name for name in (*TRAITS, *SIZES) if TRAITS.get(name) is None}
_MAY_BE_NONE -= {"vocab_size", "max_position_embeddings"}
_WORDS = {"true": True, "false": False}
_ACTIVATION_FLAGS = ("swiglu", "squared_relu", "quick_geglu", "openai_gelu")
# The kernels that fuse GELU with a bias compute the tanh approximation.
_TANH_FLAGS = ("openai_gelu", "bias_gelu_fusion", "bias_activation_fusion")
_LLAMA3_FLAGS = ("scale_positional_embedding", "use_rope_scaling", "rope_scaling")
_LINEAR_FACTORS = ("seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor")
ROPE_FACTOR = "the RoPE scaling factor"
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
#: Every name whose meaning the code in this file knows.
NAMES_READ = {
    *(*TRAITS, *SIZES, *NUMBERS, *NEMO_NAMES.values(), *(name for names in _OTHER_NAMES.values() for name in names)),
    *(*_ACTIVATION_FLAGS, *_TANH_FLAGS, "activation_func", "gated_linear_unit", ZERO_CENTRED, "apply_layernorm_1p"),
    *(*_LLAMA3_FLAGS, *LLAMA3_ROPE, "old_context_len", "scale_factor", "rope_scaling_factor", *_LINEAR_FACTORS),
    *(*YARN, "rope_type", "rotary_scaling_factor", "use_rotary_position_embeddings", "window_size"),
    *(*(f"yarn_{name}" for name in YARN), "yarn_correction_range_round_to_int"),
    *("untie_embeddings_and_output_weights", "group_query_attention", "tokenizer_type"),
}


class Framework(enum.Enum):
    NEMO = "NeMo"
    NEMO_2 = "NeMo 2"
    BRIDGE = "Megatron-Bridge"
    MEGATRON_LM = "Megatron-LM"


class Record(NamedTuple):
    """The architecture as a checkpoint spells it."""

    framework: Framework
    fields: Fields
    #: The dotted names of the classes that built the model, but for those that `family` accounts for.
    classes: tuple[str, ...] = ()
    #: The family whose own class or layer spec built it. `fields` then state what that does in code.
    family: Family | None = None


def record_of(checkpoint: Checkpoint) -> Record | None:
    """Where the checkpoint describes a Megatron model, if it does."""
    config, args = checkpoint.config, checkpoint.common.get("args")
    is_bridge = "_target_" in config and "target" not in config
    if is_bridge and isinstance(config.get("transformer"), dict):  # newer versions nest TransformerConfig's fields
        config = dict(config)
        config = config.pop("transformer") | config
    candidates = {
        Framework.BRIDGE: config if is_bridge else None,
        Framework.NEMO: config if "model_type" not in config or "target" in config else None,
        Framework.NEMO_2: config.get("config"),
        Framework.MEGATRON_LM: getattr(args, "__dict__", args),
    }
    for framework, fields in candidates.items():
        if isinstance(fields, Mapping) and all(name in fields for name in REQUIRED):
            classes = (fields.get("target"), fields.get("_target_"), config.get("_target_"))
            names = tuple(dict.fromkeys(each for each in classes if isinstance(each, str)))
            return _with_family(Record(framework, fields, names))
    return None


def _with_family(record: Record) -> Record:
    specs = {name: record.fields.get(name) for name in ("name", "transformer_layer_spec")}  # NeMo 1's, and the others'
    specs = {name: each.get("_target_") if isinstance(each, Mapping) else each for name, each in specs.items()}
    for family in all_families():
        own = [
            each for each in (*record.classes, *specs.values()) if re.fullmatch(family.built_by or "(?!)", str(each))
        ]
        # A record that the family does not understand stays as it is, and so its class is refused or reported.
        with contextlib.suppress(CheckpointError, KeyError, TypeError, ValueError):
            if own:
                fields = {**family.as_recorded(record.fields), **{name: None for name in specs if specs[name] in own}}
                return Record(
                    record.framework, fields, tuple(each for each in record.classes if each not in own), family
                )
    return record


def is_gated(fields: Fields) -> bool:
    """Whether the record says that the first MLP weight holds gate rows and up rows."""
    activation = str(fields.get("activation"))
    # With a plain GLU, a legacy NeMo model keeps the up rows in a weight of their own.
    fused = activation.startswith("fast-") or bool(fields.get("mcore_gpt"))
    flags = ("gated_linear_unit", "swiglu", "quick_geglu")
    return any(fields.get(flag) for flag in flags) or (fused and activation.endswith("glu"))


def read_settings(fields: Fields, ledger: Ledger) -> Settings:
    """The settings that `fields` state. Those that they leave out are left out."""
    fields = {
        name: _WORDS.get(value.lower(), value) if isinstance(value, str) else value for name, value in fields.items()
    }
    settings = {}
    for setting in (*TRAITS, *SIZES, *NUMBERS):
        names = (NEMO_NAMES.get(setting, setting), setting, *_OTHER_NAMES.get(setting, ()))
        values = [fields[name] for name in names if fields.get(name, "???") != "???"]  # OmegaConf's "not set"
        if setting in _MAY_BE_NONE and values or any(value is not None for value in values):
            settings[setting] = next((value for value in values if value is not None), None)
    for spelled_apart in ("activation", "rope_scaling", "sliding_window"):
        settings.pop(spelled_apart, None)
    if "untie_embeddings_and_output_weights" in fields:
        settings[TIED] = not fields["untie_embeddings_and_output_weights"]
    if "group_query_attention" in fields and not fields["group_query_attention"]:
        settings["num_query_groups"] = fields["num_attention_heads"]  # the argument's default, 1, is then unused
    if fields.get("use_rotary_position_embeddings"):
        settings["position_embedding_type"] = "rope"
    if fields.get("tokenizer_type") not in (None, "TikTokenizer"):
        settings.pop("vocab_size", None)  # other tokenizers ignore it, and `vocabulary` has a rule for NullTokenizer
    if fields.get("multi_latent_attention"):
        rope = _latent_rope(fields, ledger)
    else:
        rope = _yarn(fields, ledger) if settings.get("position_embedding_type") == "yarn" else _rope(fields, ledger)
    return settings | _norm(fields) | _activation(fields) | rope | _window(fields)


def _norm(fields: Fields) -> Settings:
    name = str(fields.get("normalization") or "").lower()
    found: Settings = {}
    if name:
        found["normalization"] = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}.get(name.removesuffix("1p"), name)
    is_centred = name == "layernorm1p" or bool(fields.get(ZERO_CENTRED) or fields.get("apply_layernorm_1p"))
    return found | {ZERO_CENTRED: is_centred}


def _activation(fields: Fields) -> Settings:
    is_tanh = any(fields.get(flag) for flag in _TANH_FLAGS)
    if function := fields.get("activation_func"):
        if isinstance(function, Mapping):
            is_tanh |= function.get("approximate") == "tanh"
            function = function.get("_target_")
        name = str(getattr(function, "name", function)).rpartition(".")[2].replace("fast_gelu", "openai_gelu")
        if fields.get("gated_linear_unit"):
            gated = {"silu": "swiglu", "gelu": "geglu", "openai_gelu": "openai-geglu", "quick_gelu": "quick-geglu"}
            name = gated.get(name, f"gated {name}")
    elif fields.get("activation"):
        name = str(fields["activation"]).removeprefix("fast-")
    elif flags := [flag for flag in _ACTIVATION_FLAGS if flag in fields]:
        name = next((flag for flag in flags if fields[flag]), "gelu")
    else:
        return {}
    return {"activation": f"openai-{name}" if is_tanh and name in ("gelu", "geglu") else name.replace("_", "-")}


def _rope(fields: Fields, ledger: Ledger) -> Settings:
    """The RoPE scaling, in Hugging Face's words."""
    linear = next(filter(None, map(fields.get, _LINEAR_FACTORS)), None)
    is_llama3_class = "old_context_len" in fields or ("_target_" in fields and "scale_factor" in fields)
    if is_llama3_class or any(fields.get(flag) == 1 for flag in _LLAMA3_FLAGS):
        if linear not in (None, 1):
            ledger.note(
                f"The checkpoint has Llama 3's RoPE scaling and a linear factor of {linear} as well. A config.json can "
                "have only the first. If the model was trained with both, the output is a different model."
            )
        scaling = {name: fields.get(name, default) for name, default in LLAMA3_ROPE.items()}
        scaling["original_max_position_embeddings"] = fields.get("old_context_len", 8192)
        factor = positive(ROPE_FACTOR, fields.get("scale_factor") or fields.get("rope_scaling_factor") or 8)
        if fields.get("use_rope_scaling") and factor != 8:
            ledger.note(
                f"The arguments give the RoPE scaling factor {factor:g}, which was used. Some of Megatron-LM's "
                "training scripts ignore that argument and scale by 8, so check which yours did."
            )
        return {"rope_scaling": {"rope_type": "llama3", "factor": factor, **scaling}}
    if linear:
        return {"rope_scaling": {"rope_type": "linear", "factor": positive(ROPE_FACTOR, linear)}}
    return {"rope_scaling": None} if any(name in fields for name in (*_LLAMA3_FLAGS, *_LINEAR_FACTORS)) else {}


def _yarn(fields: Fields, ledger: Ledger) -> Settings:
    """YaRN with ordinary attention. Megatron-LM's arguments have some of its settings without the prefix."""

    def number(name: str, default: float | None) -> float | None:
        value = fields.get(f"yarn_{name}", fields.get(name))
        return default if value is None else value and positive(name, value)

    factor = number("rotary_scaling_factor", 1.0) or 1.0
    scaling = {name: number(name, usual) for name, usual in YARN.items() if not name.startswith("mscale")}
    scaling["original_max_position_embeddings"] = whole("YaRN's length", scaling["original_max_position_embeddings"])
    scale, for_all = number("mscale", None), number("mscale_all_dim", None)
    if scale is not None and for_all is not None and (scale, for_all) != (1, 0) and factor > 1:
        scaling["attention_factor"] = (1 + 0.1 * scale * math.log(factor)) / (1 + 0.1 * for_all * math.log(factor))
        ledger.note(
            f"With mscale={scale:g} and mscale_all_dim={for_all:g}, Megatron's YaRN does not scale the attention as "
            "published models expect. The config's attention_factor says what Megatron computed."
        )
    if fields.get("yarn_correction_range_round_to_int") is False:
        scaling["truncate"] = False
    return {"position_embedding_type": "rope", "rope_scaling": {"rope_type": "yarn", "factor": factor, **scaling}}


def _latent_rope(fields: Fields, ledger: Ledger) -> Settings:
    """Multi-latent attention has RoPE settings of its own, and ignores the others."""
    if "rotary_scaling_factor" not in fields:
        return {}
    factor = positive("rotary_scaling_factor", fields["rotary_scaling_factor"])
    yarn = dict(YARN)
    for name, usual in YARN.items():
        if fields.get(name) is not None:
            yarn[name] = type(usual)(fields[name] and positive(name, fields[name]))
    if factor != 1 and fields.get("rope_type") != "rope":
        _account_for_older_yarn(fields, yarn, ledger)
        return {"rope_scaling": {"rope_type": "yarn", "factor": factor, **yarn}}
    if factor > 1 and yarn["mscale_all_dim"]:  # Megatron sharpens the softmax for YaRN even with plain RoPE
        head = sum(whole(name, fields.get(name)) for name in ("qk_head_dim", "qk_pos_emb_head_dim"))
        sharpening = 1 + 0.1 * yarn["mscale_all_dim"] * math.log(factor)
        return {"rope_scaling": None, "softmax_scale": sharpening**2 / math.sqrt(head)}
    return {"rope_scaling": None}


def _account_for_older_yarn(fields: Fields, yarn: dict[str, Any], ledger: Ledger) -> None:
    """megatron-core 0.12 took YaRN's original length from the context length, and scaled the softmax by ``mscale``."""
    original, length = "original_max_position_embeddings", fields.get("max_position_embeddings")
    if original in fields or f"yarn_{original}" in fields:
        return
    if length and "_target_" in fields:  # a config class without the field is of that time
        yarn[original] = whole("max_position_embeddings", length)
    elif length not in (None, yarn[original]):
        ledger.note(
            f"The arguments do not state YaRN's original length, so it was taken to be {yarn[original]}. If "
            f"megatron-core 0.12 or older trained this model, set rope_scaling.{original} to {length} in the output."
        )
    if yarn["mscale"] != yarn["mscale_all_dim"]:
        ledger.note(
            "If megatron-core 0.12 or older trained this model, it scaled the attention by mscale, where later "
            "versions and the output use mscale_all_dim. The two differ here."
        )


def _window(fields: Fields) -> Settings:
    """Megatron's ``window_size`` counts the tokens before the current one, and ``sliding_window`` includes it."""
    window = fields.get("window_size")
    if window is None:
        is_stated = "window_size" in fields or "sliding_window" in fields
        return {"sliding_window": fields.get("sliding_window")} if is_stated else {}
    if not isinstance(window, list | tuple) or len(window) != 2 or (window[1] != 0 and list(window) != [-1, -1]):
        raise CheckpointError(f"Expected a causal window_size such as [4095, 0], found {window!r}.")
    return {"sliding_window": None if window[0] == -1 else (window[0] and whole("window_size", window[0])) + 1}
