"""Qwen2-MoE and Qwen3-MoE: Qwen2 and Qwen3 with experts in some or all layers."""

from collections.abc import Iterator
from dataclasses import replace

from shardbook.errors import CheckpointError
from shardbook.models.families.experts import DENSE_MLP, ROUTED_EXPERTS, separate_experts, shared_expert
from shardbook.models.families.llama import (
    ATTENTION_AND_NORMS,
    HF,
    LAYER,
    MISTRAL,
    OUTSIDE_LAYERS,
    QK_NORMS,
    QWEN2,
    llama_fields,
    qkv,
)
from shardbook.models.families.qwen3 import QWEN3
from shardbook.models.settings import Settings, dense_layers, every_layer, expert_layers, whole
from shardbook.models.table import Config, Field, Weight

#: Scaling the chosen experts' weights to add up to 1 is the same as taking the softmax after choosing.
NORM_TOPK_PROB = Field("norm_topk_prob", "moe_router_pre_softmax", False, values={True: False, False: True})


def _sparse_layers(config: Config, settings: Settings) -> list[int] | None:
    step, dense = whole("decoder_sparse_step", config["decoder_sparse_step"]), config["mlp_only_layers"] or []
    if not isinstance(dense, list):
        raise CheckpointError(f"Expected a list of layers for mlp_only_layers, found {dense!r}.")
    pattern = [int(layer not in dense and (layer + 1) % step == 0) for layer in every_layer(settings)]
    return None if all(pattern) else pattern


def _fields(*, experts: int, chosen: int, width: int) -> list[Field]:
    return [
        Field("num_experts", "num_moe_experts", experts),
        Field("num_experts_per_tok", "moe_router_topk", chosen),
        Field("moe_intermediate_size", "moe_ffn_hidden_size", width),
        Field("mlp_only_layers", "moe_layer_freq", read=_sparse_layers, write=dense_layers),
        Field("decoder_sparse_step", None, 1, write=lambda settings: 1),
        NORM_TOPK_PROB,
        Field("use_sliding_window", None, False),
    ]


def experts_as_read(config: Config) -> Config:
    """transformers 5 has a second name for the number of experts, which version 4 does not read."""
    return {"num_experts": config["num_local_experts"]} if "num_local_experts" in config else {}


def _remarks(settings: Settings) -> Iterator[str]:
    if settings["kv_channels"] * settings["num_attention_heads"] != settings["hidden_size"]:
        yield "transformers 4 cannot build a Qwen2-MoE whose heads do not add up to its hidden size. Version 5 can."


_ROWS = [*OUTSIDE_LAYERS, *ATTENTION_AND_NORMS, *DENSE_MLP, *ROUTED_EXPERTS]

QWEN2_MOE = replace(
    QWEN2,
    name="Qwen2-MoE",
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    fixed={**MISTRAL.fixed, "moe_shared_expert_gate": True},
    fields=[
        *llama_fields(groups=16, positions=32768, epsilon=1e-6, theta=1e4),
        *_fields(experts=60, chosen=4, width=1408),
        Field("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", 5632),
        Field("qkv_bias", "add_qkv_bias", True),
    ],
    weights=[
        *_ROWS,
        qkv("bias", only_if="add_qkv_bias"),
        *shared_expert("shared_expert"),
        Weight(f"{LAYER}mlp.shared_experts.gate_weight", f"{HF}mlp.shared_expert_gate.weight", layers=expert_layers),
    ],
    as_saved=separate_experts,
    remarks=_remarks,
)

QWEN3_MOE = replace(
    QWEN3,
    name="Qwen3-MoE",
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    fields=[
        *llama_fields(groups=4, positions=32768, epsilon=1e-6, theta=1e4),
        *_fields(experts=128, chosen=8, width=768),
        Field("attention_bias", None, False),
    ],
    weights=[*_ROWS, *QK_NORMS],
    as_saved=separate_experts,
    as_read=experts_as_read,
    harmless=(*QWEN3.harmless, "num_local_experts", "qkv_bias", "shared_expert_intermediate_size", "use_qk_norm"),
)
