"""NeMo 1's dialect: Megatron's keys after ``model.``, and the config of a MegatronGPTModel."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardbook.checkpoint import Arrangement, Checkpoint, Dialect, Parallel
from shardbook.errors import CheckpointError, some, warn
from shardbook.formats.rank_files import stated_parallel
from shardbook.formats.torchfile.state_dicts import MODULE_VERSIONS
from shardbook.models import keys, parallel, tokenizer, vocabulary
from shardbook.models.dialects import megatron
from shardbook.models.families import falcon
from shardbook.models.hf_config import family_of, settings_of
from shardbook.models.keys import EMBEDDING
from shardbook.models.known_settings import KEPT_CONFIG, account_for_config, account_for_record
from shardbook.models.ledger import Ledger
from shardbook.models.model import Model, Request, weights_only
from shardbook.models.record import LLAMA3_ROPE, NAMES_READ, NEMO_NAMES, ROPE_FACTOR, Framework, record_of
from shardbook.models.settings import (
    NUMBERS,
    SIZES,
    TIED,
    TRAITS,
    ZERO_CENTRED,
    Settings,
    differences,
    is_top_1_with_softmax_last,
    positive,
    with_one_width,
)

NOUN = "a .nemo"
PRECISIONS = {torch.float16: 16, torch.bfloat16: "bf16"}
_TARGET = "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel"
_KEEPS_THE_CONFIG = "Convert --to torch_dist, which keeps the model's own config as it is."
#: The traits that NeMo 2.3.2, on megatron-core 0.12, ignores or overrules in a config like ours.
_NOT_IN_NEMO = """
    activation_func_clamp_value apply_residual_connection_post_layernorm attention_output_gate attention_type
    attn_logit_softcapping final_logit_softcapping glu_linear_offset headscale moe_mlp_glu_interleave_size
    moe_shared_expert_gate no_rope_freq normalize_attention_scores post_layernorm qk_l2_norm
    qk_norm_across_heads rotary_base_local softmax_type transformer_block_type use_mup window_attn_skip_freq
"""
_ACTIVATIONS = ("gelu", "geglu", "openai-gelu", "openai-geglu", "reglu", "swiglu", "squared-relu")


def is_nemo_gpt(source: Checkpoint) -> bool:
    """Whether the keys are those of a GPT for which we can write a NeMo 1 config."""
    return keys.is_gpt(source.tensors) and not keys.has_latent_attention(source.tensors)


def _has_nemo_config(source: Checkpoint) -> bool:
    record = record_of(source)
    return record is not None and record.framework is Framework.NEMO and is_nemo_gpt(source)


def can_describe(source: Checkpoint, request: Request) -> bool:
    """Whether a NeMo 1 config can say what this Megatron GPT computes."""
    if _has_nemo_config(source):
        return True
    settings = megatron.settings_of(source, replace(request, ledger=Ledger()))
    with contextlib.suppress(CheckpointError):
        return bool(nemo_config(settings))
    return False


def _stays_state_dict(source: Checkpoint, request: Request) -> bool:
    is_legacy = any("language_model." in name for name in source.tensors) and _has_nemo_config(source)
    is_kept = request.keep_arrangement and source.dialect is Dialect.NEMO and not megatron.is_sharded(source)
    return bool(request.tp or request.pp or is_legacy or is_kept)


def needs_model(source: Checkpoint, request: Request) -> bool:
    if not keys.is_gpt(source.tensors):
        return source.dialect is Dialect.HF or bool(request.base_config(source))
    if _has_nemo_config(source):
        return megatron.is_sharded(source) or not _stays_state_dict(source, request)
    is_described = record_of(source) or request.base_config(source)
    return is_nemo_gpt(source) and bool(is_described or source.dialect is not Dialect.NEMO)


def encode(model: Model, source: Checkpoint, request: Request) -> Checkpoint:
    if _stays_state_dict(source, request):
        return _in_rank_files(state_dict(model, source, request), source, request)
    result, weights = _described(model, source, request, lay_out=not _has_nemo_config(source))
    return megatron.sharded(_as_mcore(result, request), weights, model.extra_state, model.settings, "model.")


def state_dict(model: Model, source: Checkpoint, request: Request) -> Checkpoint:
    """The model as NeMo's module holds it."""
    result, weights = _described(model, source, request, lay_out=True)
    entries = keys.state_dict_keys(weights, model.settings["parallel_attention"]), model.extra_state
    return megatron.with_entries(_as_mcore(result, request), *entries, Arrangement.STATE_DICT, "model.")


def _as_mcore(checkpoint: Checkpoint, request: Request) -> Checkpoint:
    return replace(checkpoint, config=request.ledger.update(checkpoint.config, {"mcore_gpt": True}))


def carry(source: Checkpoint, request: Request) -> Checkpoint:
    """Keep the names and the config. A NeMo GPT may change its parallel sizes, and with them its padding."""
    source = weights_only(source, NOUN, request.ledger, keep_extra_state=True)
    if _has_nemo_config(source):
        model = megatron.decode(source, replace(request, ledger=(decoding := Ledger())))  # nothing is really dropped
        request.ledger.notes += decoding.notes if request.config else []
        result, weights = _described(model, source, request, lay_out=bool(request.tp or request.pp))
        result = replace(result, tensors=vocabulary.with_rows(source.tensors, weights[EMBEDDING].shape[0]))
        return _in_rank_files(result, source, request)
    if (request.tp or 1) * (request.pp or 1) > 1:
        raise CheckpointError(f"Only NeMo's GPT can be split by --tp and --pp, and {source.location} is not one.")
    if "target" not in source.config:
        warn(f"{source.location} has no NeMo config with a `target`, so NeMo can restore only the weights.")
    config, artifacts = tokenizer.packed(source, request.tokenizer, request.ledger)
    common = {name: each for name, each in source.common.items() if name == MODULE_VERSIONS}
    arrangement = Arrangement.SHARDED if megatron.is_sharded(source) else source.arrangement
    result = replace(source, config=config, artifacts=artifacts, common=common, arrangement=arrangement)
    return _in_rank_files(result, source, request)


def _in_rank_files(result: Checkpoint, source: Checkpoint, request: Request) -> Checkpoint:
    """Split for the sizes that were asked for. Without any, a .nemo that had a file for each rank keeps them."""
    if request.tp or request.pp:
        return parallel.split(result, Parallel(request.tp or 1, request.pp or 1))
    if result.arrangement is Arrangement.RANK_FILES and source.dialect is Dialect.NEMO:
        return parallel.split(result, stated_parallel(result.config)._replace(ep=1))
    return result


def _described(model: Model, source: Checkpoint, request: Request, lay_out: bool) -> tuple[Checkpoint, keys.Tensors]:
    """`source` with a NeMo config and tokenizer, and the weights padded as that config says."""
    ledger, is_nemo = request.ledger, _has_nemo_config(source)
    if is_nemo:
        config, artifacts = tokenizer.packed(source, request.tokenizer, ledger)
    else:
        if model.record:
            account_for_record(model.record, "a NeMo config", ledger)
        if model.base:
            account_for_config(model.base, family_of(model.base), ledger)
        if lost := [name for name, value in model.settings.items() if name not in NAMES_READ and value is not None]:
            ledger.note(f"A NeMo config has no field for {some(lost)}, so NeMo will build the model without.")
        config = nemo_config(model.settings) | {"precision": PRECISIONS.get(model.weights[EMBEDDING].dtype, 32)}
        _warn_if_top_1(model.settings)
        if model.base:  # where the kept config is wrong, silence would let it win on the way back
            wrong = set(differences(model.settings, settings_of(model.base))) - {"vocab_size"}
            spelled = {**NEMO_NAMES, "sliding_window": "window_size", "rope_scaling": "seq_len_interpolation_factor"}
            config = {spelled.get(name, name): TRAITS.get(name) for name in sorted(wrong)} | config
        tokenizer.warn_if_absent(source, model.tokenizer)
        config, artifacts = config | {"tokenizer": tokenizer.nemo_section(model.tokenizer)}, model.tokenizer
    if model.base:
        config = config | {KEPT_CONFIG: dict(model.base)}
    rows = model.weights[EMBEDDING].shape[0]
    if lay_out:
        rows, changes = _layout(model, config, request.tp or 1, request.pp or 1, ledger)
        config = ledger.update(config, changes) if is_nemo else config | changes
    return replace(source, config=config, artifacts=artifacts, common={}), vocabulary.with_rows(model.weights, rows)


def _warn_if_top_1(settings: Settings) -> None:
    if is_top_1_with_softmax_last(settings):
        warn(
            "NeMo will refuse to build this model: Megatron does not allow moe_router_topk=1 with the softmax after "
            "the choice. Do not set moe_router_pre_softmax, as its message advises: that is another model."
        )


def _layout(model: Model, config: Mapping[str, Any], tp: int, pp: int, ledger: Ledger) -> tuple[int, dict[str, Any]]:
    """The rows that the embedding must have at `tp` and `pp`, and the config fields that say so."""
    parallel.check_sizes(model.settings, model.weights, tp, pp)
    size, stored = model.settings["vocab_size"], model.weights[EMBEDDING].shape[0]
    multiple = config.get("make_vocab_size_divisible_by")
    if type(multiple) is not int or multiple < 1 or stored % multiple:
        multiple = math.gcd(size, 128)  # as NeMo's own converters choose it: no padding at TP=1
    if size == stored and size % tp == 0:
        multiple = math.gcd(multiple, size // tp)  # it splits as it is, so it gets no padding
    rows = vocabulary.padded_rows(size, multiple * tp)
    changes: dict[str, Any] = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "make_vocab_size_divisible_by": multiple,
    }
    # NeMo works the rows out from the tokenizer. Where that would go wrong, it has to be told.
    if config.get("override_vocab_size") or tokenizer.token_count(model.tokenizer) != size:
        changes["override_vocab_size"] = rows
        if rows != size:
            changes["unpadded_vocab_size"] = size
    unused = {"virtual_pipeline_model_parallel_size": None, "expert_model_parallel_size": 1}
    changes |= {name: value for name, value in unused.items() if name in config}
    if rows != stored:
        ledger.note(f"The vocabulary has {size:,} tokens, and its {stored:,} rows became {rows:,} for TP={tp}.")
    return rows, changes


def nemo_config(settings: Settings) -> dict[str, Any]:
    """The config of a MegatronGPTModel with these settings. NeMo hands on those that Megatron has a field for."""
    if settings["multi_latent_attention"]:
        raise CheckpointError(f"Shardbook writes no NeMo 1 config for multi-latent attention. {_KEEPS_THE_CONFIG}")
    lacking = [name for name in _NOT_IN_NEMO.split() if settings[name] != TRAITS[name]]
    lacking += ["activation"] if settings["activation"] not in _ACTIVATIONS else []
    if lacking:
        named = some([f"{name}={settings[name]!r}" for name in lacking], 8)
        raise CheckpointError(f"NeMo 1 has no layer that computes {named}. {_KEEPS_THE_CONFIG}")
    settings = with_one_width(settings) | {"moe_layer_freq": settings["moe_layer_freq"]}
    spelled_apart = {"vocab_size", "sliding_window", "rope_scaling", *falcon.CUSTOM}
    if settings["moe_ffn_hidden_size"] == settings["ffn_hidden_size"]:
        spelled_apart.add("moe_ffn_hidden_size")
    always = ("normalization", "activation", "position_embedding_type", "add_bias_linear", "rotary_percent")
    config: dict[str, Any] = {"mcore_gpt": True, "micro_batch_size": 1, "global_batch_size": 1}
    config["optim"] = {"name": "fused_adam"}  # NeMo reads this section even when it only restores
    config["transformer_engine"] = True  # its other layers have other keys, and no window
    for name in (*SIZES, *NUMBERS, *TRAITS):
        if name not in spelled_apart and (name in always or settings[name] != TRAITS.get(name)):
            config[NEMO_NAMES.get(name, name)] = settings[name]
    activation = settings["activation"].removeprefix("openai-")
    config |= {
        "encoder_seq_length": settings["max_position_embeddings"],
        TIED: settings[TIED],
        "normalization": settings["normalization"].lower(),
        "activation": f"fast-{activation}" if activation.endswith("glu") else activation,
        "openai_gelu": activation != settings["activation"],
        "bias_activation_fusion": False,  # Megatron refuses it with openai_gelu, and it would approximate gelu
        "bias_dropout_add_fusion": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "ffn_dropout": 0.0,
    }
    if settings[ZERO_CENTRED]:
        config[ZERO_CENTRED] = True
    if settings["parallel_attention"]:
        config |= {"name": falcon.SPEC, "mcore_customization_config": {name: settings[name] for name in falcon.CUSTOM}}
    elif settings["qk_layernorm"] or settings["moe_layer_freq"]:
        config["name"] = "decoder_block_gpt"  # NeMo's default layer spec ignores these two settings
    if window := settings["sliding_window"]:
        # NeMo ignores the second field. It tells us that the first is not in the sense of NeMo's own converter.
        config |= {"window_size": [window - 1, 0], "sliding_window": window}
    return config | _rope_fields(settings["rope_scaling"]) | {"target": _TARGET}


def _rope_fields(scaling: Mapping[str, Any] | None) -> dict[str, Any]:
    if not scaling:
        return {}
    rest = {name: value for name, value in scaling.items() if name != "factor"}
    if rest == {"rope_type": "linear"}:
        return {"seq_len_interpolation_factor": positive(ROPE_FACTOR, scaling.get("factor"))}
    if rest == {"rope_type": "llama3", **LLAMA3_ROPE}:
        return {"scale_positional_embedding": True, "scale_factor": scaling.get("factor", 8)}
    raise CheckpointError(
        f"A NeMo config cannot express the RoPE scaling {dict(scaling)}: it has only linear scaling and Llama 3's. "
        + _KEEPS_THE_CONFIG
    )
