"""Phi-3 and Phi-4: Mistral with queries, keys and values in one weight, and gate and up in another."""

from dataclasses import replace

from shardbook.models.families.glm import FUSED_MLP
from shardbook.models.families.llama import ATTENTION_AND_NORMS, HF, MISTRAL, OUTSIDE_LAYERS, llama_fields
from shardbook.models.table import Field

PHI3 = replace(
    MISTRAL,
    name="Phi-3",
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    fields=[
        *llama_fields(groups=None, positions=4096, epsilon=1e-5, theta=1e4),
        Field("partial_rotary_factor", "rotary_percent", 1.0),
        Field("sliding_window", "sliding_window"),
        Field("rope_scaling", None),  # transformers allows only LongRoPE here, which Megatron lacks
    ],
    weights=[
        *OUTSIDE_LAYERS,
        *(replace(row, hf=f"{HF}self_attn.qkv_proj.weight") if row.part.fusion else row for row in ATTENTION_AND_NORMS),
        *FUSED_MLP,
    ],
    built_by=r"nemo\.collections\.llm\.gpt\.model\.phi3mini\.Phi3(Config\w*|Model)",
    harmless=("attention_bias", "embd_pdrop", "resid_pdrop", "original_max_position_embeddings"),
    token_ids=(1, 32000, 32000),
)
