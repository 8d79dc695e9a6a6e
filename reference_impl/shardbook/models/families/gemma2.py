"""Gemma 2: norms after the attention and the MLP too, capped logits, and a window in every other layer."""

from collections.abc import Iterator
from dataclasses import replace

from shardbook.models.families.gemma import ACTIVATIONS, CLASSES, GEMMA
from shardbook.models.families.llama import (
    ATTENTION,
    FC1,
    FC2,
    HF,
    MISTRAL,
    OUTSIDE_LAYERS,
    PROJ,
    gated_mlp,
    llama_fields,
)
from shardbook.models.families.windows import has_window_step, window_fields
from shardbook.models.settings import Settings, positive
from shardbook.models.table import Config, Field, Weight


def _softmax_scale(config: Config) -> float:
    return float(positive("query_pre_attn_scalar", config["query_pre_attn_scalar"]) ** -0.5)


def gemma2_fields(*, positions: int, theta: float) -> list[Field]:
    return [
        *llama_fields(
            groups=4, positions=positions, epsilon=1e-6, theta=theta, head=256, tied=True, without=["hidden_act"]
        ),
        Field("hidden_activation", "activation", "gelu_pytorch_tanh", values=ACTIVATIONS | {"gelu": "geglu"}),
        Field(
            "query_pre_attn_scalar",
            "softmax_scale",
            256,
            read=lambda config, settings: _softmax_scale(config),
            write=lambda s: round(s["softmax_scale"] ** -2) if s["softmax_scale"] else s["kv_channels"],
        ),
        Field("attention_bias", None, False),
        Field("use_bidirectional_attention", None, False),
    ]


def _as_recorded(fields: Config) -> Config:
    fields, custom = dict(fields), dict(fields.get("mcore_customization_config") or {})  # where NeMo 1 keeps these
    for name in custom.keys() & {"attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"}:
        fields[name] = custom.pop(name)
    return fields | {
        "apply_embedding_scaling": fields.get("apply_embedding_scaling", "_target_" in fields),
        "post_layernorm": True,
        "window_attn_skip_freq": 2,
        "softmax_scale": _softmax_scale(fields),
        "query_pre_attn_scalar": None,
        "mcore_customization_config": custom,
    }


def _refusals(settings: Settings) -> Iterator[str]:
    if not has_window_step(settings, 2):
        yield "these layer_types (Megatron-Bridge's Gemma 2 has a window in every other layer, from the first)"


def _remarks(settings: Settings) -> Iterator[str]:
    if settings["layernorm_epsilon"] != 1e-5:
        yield (
            f"The norms after the attention and the MLP have the epsilon {settings['layernorm_epsilon']} in "
            "transformers and always 1e-05 in Megatron-Bridge and NeMo, so the logits will differ slightly."
        )


GEMMA2 = replace(
    GEMMA,
    name="Gemma 2",
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    fixed={**GEMMA.fixed, "post_layernorm": True},
    fields=[
        *gemma2_fields(positions=8192, theta=1e4),
        *window_fields(window=4096),
        Field("attn_logit_softcapping", "attn_logit_softcapping", 50.0),
        Field("final_logit_softcapping", "final_logit_softcapping", 30.0),
    ],
    weights=[
        *OUTSIDE_LAYERS,
        *ATTENTION,
        Weight(f"{PROJ}post_layernorm.weight", f"{HF}post_attention_layernorm.weight"),
        Weight(f"{FC1}layer_norm_weight", f"{HF}pre_feedforward_layernorm.weight"),
        *gated_mlp(),
        Weight(f"{FC2}post_layernorm.weight", f"{HF}post_feedforward_layernorm.weight"),
    ],
    as_read=MISTRAL.as_read,
    built_by=CLASSES.format(2),
    as_recorded=_as_recorded,
    harmless=("hidden_act", "cache_implementation", "sliding_window_size"),
    refusals=_refusals,
    remarks=_remarks,
)
