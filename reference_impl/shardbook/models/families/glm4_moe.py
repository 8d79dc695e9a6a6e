"""GLM-4.5: DeepSeek-V3's experts and multi-token prediction, with ordinary attention."""

from dataclasses import replace

from shardbook.models.families.deepseek_v3 import DEEPSEEK_V3, expert_fields, routing_refusals, weights_around
from shardbook.models.families.llama import ATTENTION_AND_NORMS, MISTRAL, QK_NORMS, llama_fields, qkv
from shardbook.models.table import Field

GLM4_MOE = replace(
    DEEPSEEK_V3,
    name="GLM-4.5",
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    fixed={**MISTRAL.fixed, "moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    fields=[
        *llama_fields(groups=8, positions=131072, epsilon=1e-5, theta=1e4),
        *expert_fields(experts=128, width=1408, dense=1, groups=(1, 1), factor=1.0),
        Field("partial_rotary_factor", "rotary_percent", 0.5),
        Field("attention_bias", "add_qkv_bias", False),
        Field("use_qk_norm", "qk_layernorm", False),
    ],
    weights=weights_around([*ATTENTION_AND_NORMS, qkv("bias", only_if="add_qkv_bias"), *QK_NORMS]),
    harmless=(),
    token_ids=(None, None, None),
    refusals=routing_refusals,
    remarks=MISTRAL.remarks,
)
