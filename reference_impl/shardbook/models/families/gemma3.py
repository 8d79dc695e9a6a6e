"""Gemma 3's text model: Gemma 2 with Qwen3's norms in place of caps, and its own RoPE in the layers with a window."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardbook.errors import CheckpointError
from shardbook.models.families.gemma import CLASSES
from shardbook.models.families.gemma2 import GEMMA2, gemma2_fields
from shardbook.models.families.llama import QK_NORMS
from shardbook.models.families.windows import has_window_step, window_fields
from shardbook.models.settings import Settings
from shardbook.models.table import Config, Field


def _as_read(config: Config) -> Config:
    """transformers 5 keeps the RoPE settings by type of layer."""
    by_type = config.get("rope_parameters")
    if not isinstance(by_type, Mapping):
        return {}
    full, local = (by_type.get(f"{kind}_attention") or {} for kind in ("full", "sliding"))
    if (
        not isinstance(full, Mapping)
        or not isinstance(local, Mapping)
        or local.get("rope_type", "default") != "default"
    ):
        raise CheckpointError(f"Expected rope_parameters that scale only full_attention, found {by_type!r}.")
    bases = {"rope_theta": full.get("rope_theta"), "rope_local_base_freq": local.get("rope_theta")}
    return {"rope_parameters": full, **{name: base for name, base in bases.items() if base}}


def _as_recorded(fields: Config) -> Config:
    if fields.get("seq_len_interpolation_factor"):
        raise ValueError("it would scale the RoPE of all layers")
    (local, full), factor = fields["rotary_base"], fields.get("rope_scaling_factor", 1)
    return {
        **fields,
        **dict.fromkeys(("apply_embedding_scaling", "post_layernorm"), True),
        "qk_layernorm": fields["_target_"].startswith("nemo") or fields["qk_layernorm"],
        "rotary_base": full,
        "rotary_base_local": local,
        "rotary_percent": 1.0,
        "rope_scaling": False,
        "seq_len_interpolation_factor": None if factor == 1 else factor,
        "window_size": [fields["window_size"] - 1, 0],
        "sliding_window": fields["window_size"],
        "window_attn_skip_freq": sum(fields["interleaved_attn_pattern"]),
        "interleaved_attn_pattern": None,
    }


def _refusals(settings: Settings) -> Iterator[str]:
    pattern = settings["window_attn_skip_freq"] or [1] * settings["num_layers"]
    if not has_window_step(settings, [*pattern, 0].index(0) + 1):
        yield "these layer_types (in Megatron-Bridge's Gemma 3, the layers with no window come at a fixed step)"
    if (scaling := settings["rope_scaling"]) and scaling["rope_type"] != "linear":
        yield f"rope_scaling={scaling} (Megatron-Bridge's Gemma 3 has only linear scaling)"


GEMMA3 = replace(
    GEMMA2,
    name="Gemma 3",
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    fixed={**GEMMA2.fixed, "qk_layernorm": True},
    fields=[
        *gemma2_fields(positions=131072, theta=1e6),
        *window_fields(window=4096, step=lambda config: config.get("sliding_window_pattern", 6)),
        Field("rope_local_base_freq", "rotary_base_local", 1e4),
        Field("attn_logit_softcapping", None),
        Field("final_logit_softcapping", None),
    ],
    weights=[*GEMMA2.weights, *QK_NORMS],
    as_read=_as_read,
    built_by=CLASSES.format(3),
    as_recorded=_as_recorded,
    harmless=("cache_implementation", "sliding_window_pattern", "_sliding_window_pattern"),
    refusals=_refusals,
)
