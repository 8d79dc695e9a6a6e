"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from shardbook.models.families.experts import EXPERT, separate_experts
from shardbook.models.families.llama import ATTENTION_AND_NORMS, HF, LAYER, MISTRAL, OUTSIDE_LAYERS, llama_fields
from shardbook.models.table import Field, Weight

_HF_EXPERT = HF + "block_sparse_moe.experts.{expert}."

MIXTRAL = replace(
    MISTRAL,
    name="Mixtral",
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    fields=[
        *llama_fields(groups=8, positions=131072, epsilon=1e-5, theta=1e6),
        Field("sliding_window", "sliding_window"),
        Field("num_local_experts", "num_moe_experts", 8),
        Field("num_experts_per_tok", "moe_router_topk", 2),
    ],
    weights=[
        *OUTSIDE_LAYERS,
        *ATTENTION_AND_NORMS,
        Weight(f"{LAYER}mlp.router.weight", f"{HF}block_sparse_moe.gate.weight"),
        Weight(f"{EXPERT}linear_fc1.weight", (f"{_HF_EXPERT}w1.weight", f"{_HF_EXPERT}w3.weight")),
        Weight(f"{EXPERT}linear_fc2.weight", f"{_HF_EXPERT}w2.weight"),
    ],
    as_saved=lambda tensors: separate_experts(tensors, "block_sparse_moe", ("w1", "w3", "w2")),
)
