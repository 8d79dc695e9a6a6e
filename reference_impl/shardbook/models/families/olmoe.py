"""OLMoE: experts in every layer, and one norm across the queries of all heads, and one across their keys."""

from collections.abc import Iterator
from dataclasses import replace

from shardbook.models.families.experts import ROUTED_EXPERTS
from shardbook.models.families.llama import ATTENTION_AND_NORMS, OUTSIDE_LAYERS, QK_NORMS, llama_fields
from shardbook.models.families.qwen_moe import NORM_TOPK_PROB, QWEN3_MOE
from shardbook.models.parts import key_rows, query_rows
from shardbook.models.settings import Settings
from shardbook.models.table import Field


def _refusals(settings: Settings) -> Iterator[str]:
    if settings["num_query_groups"] != settings["num_attention_heads"]:
        yield f"num_query_groups={settings['num_query_groups']} (Megatron-Bridge's OLMoE needs a key for each head)"


OLMOE = replace(
    QWEN3_MOE,
    name="OLMoE",
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    fixed={**QWEN3_MOE.fixed, "qk_norm_across_heads": True},
    fields=[
        *llama_fields(groups=None, positions=4096, epsilon=1e-5, theta=1e4, without=["head_dim"]),
        Field("num_experts", "num_moe_experts", 64),
        Field("num_experts_per_tok", "moe_router_topk", 8),
        NORM_TOPK_PROB,
        Field("attention_bias", None, False),
        Field("clip_qkv", None),
    ],
    weights=[
        *OUTSIDE_LAYERS,
        *ATTENTION_AND_NORMS,
        *(replace(row, shape=(rows,)) for row, rows in zip(QK_NORMS, (query_rows, key_rows), strict=True)),
        *ROUTED_EXPERTS,
    ],
    built_by=r"megatron\.bridge\.models\.olmoe\.olmoe_provider\.(olmoe_layer_spec|OlMoEModelProvider)",
    as_recorded=lambda fields: {**fields, "qk_norm_across_heads": True},
    harmless=("num_local_experts",),
    token_ids=(None, 50279, 1),
    refusals=_refusals,
)
