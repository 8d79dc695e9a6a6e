"""GLM-4-9B, and with it ChatGLM2 and 3: RoPE on neighbouring channels of half a head, and gate and up in one."""

from dataclasses import replace

from shardbook.models.families.llama import (
    ATTENTION_AND_NORMS,
    FC1,
    FC2,
    HF,
    MISTRAL,
    OUTSIDE_LAYERS,
    llama_fields,
    qkv,
)
from shardbook.models.table import Field, Weight

FUSED_MLP = [
    Weight(f"{FC1}weight", f"{HF}mlp.gate_up_proj.weight"),
    Weight(f"{FC2}weight", f"{HF}mlp.down_proj.weight"),
]

GLM = replace(
    MISTRAL,
    name="GLM-4",
    model_type="glm",
    architecture="GlmForCausalLM",
    fixed={**MISTRAL.fixed, "rotary_interleaved": True},
    fields=[
        *llama_fields(groups=2, positions=131072, epsilon=1.5625e-7, theta=1e4, head=128),
        Field("partial_rotary_factor", "rotary_percent", 0.5),
        Field("attention_bias", "add_qkv_bias", True),
    ],
    weights=[*OUTSIDE_LAYERS, *ATTENTION_AND_NORMS, qkv("bias", only_if="add_qkv_bias"), *FUSED_MLP],
    token_ids=(None, 151329, 151329),
)
