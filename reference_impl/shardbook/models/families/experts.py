"""The rows that the families with experts share."""

from dataclasses import replace

from shardbook.models.families.llama import HF, LAYER, gated_mlp
from shardbook.models.settings import dense_layers, expert_layers
from shardbook.models.table import Weight
from shardbook.tensors import LazyTensor

EXPERT = LAYER + "mlp.experts.local_experts.{expert}."
DENSE_MLP = [replace(row, layers=dense_layers) for row in gated_mlp()]
ROUTED_EXPERTS = [
    replace(row, layers=expert_layers)
    for row in (
        Weight(f"{LAYER}mlp.router.weight", f"{HF}mlp.gate.weight"),
        *gated_mlp(EXPERT, HF + "mlp.experts.{expert}."),
    )
]


def shared_expert(hf: str) -> list[Weight]:
    rows = gated_mlp(f"{LAYER}mlp.shared_experts.", f"{HF}mlp.{hf}.")
    return [replace(row, layers=expert_layers, only_if="moe_shared_expert_intermediate_size") for row in rows]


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
