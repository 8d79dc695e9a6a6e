"""Qwen3: Qwen2 with no biases, and with a norm on each head's queries and keys."""

from dataclasses import replace

from shardbook.models.families.llama import MISTRAL, QK_NORMS, QWEN2, llama_fields
from shardbook.models.table import Field

QWEN3 = replace(
    QWEN2,
    name="Qwen3",
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    fixed={**MISTRAL.fixed, "qk_layernorm": True},
    fields=[
        *llama_fields(groups=32, positions=32768, epsilon=1e-6, theta=1e4, head=128),
        Field("attention_bias", None, False),
        Field("use_sliding_window", None, False),
    ],
    weights=[*MISTRAL.weights, *QK_NORMS],
)
