"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from shardbook.models.families.llama import ATTENTION_AND_NORMS, HF, LAYER, MISTRAL, OUTSIDE_LAYERS, llama_fields
from shardbook.models.table import Field, Weight
from shardbook.tensors import LazyTensor

EXPERT, _HF_EXPERT = LAYER + "mlp.experts.local_experts.{expert}.", HF + "block_sparse_moe.experts.{expert}."


def separate_experts(
    tensors: dict[str, LazyTensor], block: str = "mlp", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, LazyTensor]:
    """transformers 5 holds a layer's experts in two stacked tensors, and takes them apart as it saves."""
    stacks = {"experts.gate_up_proj": names[:2], "experts.down_proj": names[2:]}
    saved = {}
    for name, tensor in tensors.items():
        layer, _, inner = name.partition(".mlp.")
        if inner in stacks and tensor.ndim == 3 and tensor.numel:
            for expert in range(tensor.shape[0]):
                weights = tensor.select(0, expert).split(0, len(stacks[inner]))
                for part, weight in zip(stacks[inner], weights, strict=True):
                    saved[f"{layer}.{block}.experts.{expert}.{part}.weight"] = weight
        else:
            saved[f"{layer}.{block}.{inner}" if inner == "gate.weight" else name] = tensor
    return saved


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
