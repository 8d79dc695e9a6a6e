"""Tensor-parallel layers that know their place in a checkpoint.

Each is built from the whole weight and keeps its own part, so a seed gives the same model on every layout.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardbook.dist_checkpointing.mapping import ShardedObject, ShardedTensor, ShardedTensorFactory
from shardbook.training.parallel import ParallelLayout, gathered, shared, summed

# One (axis, position, count) for each axis that a parent puts in front of a tensor, such as the layer number.
Offsets = tuple[tuple[int, int, int], ...]


class ShardedModule(nn.Module):
    """A module that describes its own parameters to a checkpoint, and asks its children for theirs."""

    #: The dimension along which tensor parallelism cuts ``weight``; other parameters are whole on every rank.
    weight_axis: int | None = None

    def __init__(self, layout: ParallelLayout) -> None:
        super().__init__()
        self.layout = layout

    def sharded_state_dict(self, key_prefix: str = "", offsets: Offsets = ()) -> dict[str, Any]:
        """Return ``state_dict()`` with each tensor wrapped in a description of where it belongs.

        ``key_prefix`` goes in front of the keys in the checkpoint. The keys of the returned dict are always
        those that ``load_state_dict`` expects.
        """
        tp, dp = self.layout.tp, self.layout.dp
        state: dict[str, Any] = {}
        for name, parameter in self.named_parameters(recurse=False):
            axis = self.weight_axis if name == "weight" else None
            cut = () if axis is None else ((len(offsets) + axis, tp.rank, tp.size),)
            state[name] = ShardedTensor.from_rank_offsets(
                key_prefix + name,
                parameter,
                *offsets,
                *cut,
                prepend_axis_num=len(offsets),
                replica_id=(0, 0 if cut else tp.rank, dp.rank),
            )
        for name, child in self.named_children():
            if isinstance(child, ShardedModule):
                state |= under(name, child.sharded_state_dict(f"{key_prefix}{name}.", offsets))
        return state


def under(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Name a child's entries as its parent's state dict does."""
    return {f"{name}.{key}": value for key, value in state.items()}


class RMSNorm(ShardedModule):
    def __init__(self, size: int, epsilon: float, layout: ParallelLayout) -> None:
        super().__init__(layout)
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, hidden.shape[-1:], self.weight, self.epsilon)


class VocabularyTable(ShardedModule):
    """One row per token, padded with zero rows until the ranks hold equally many."""

    weight_axis = 0

    def __init__(self, whole: Tensor, layout: ParallelLayout) -> None:
        super().__init__(layout)
        self.vocab_size = len(whole)
        padded = F.pad(whole, (0, 0, 0, -len(whole) % layout.tp.size))
        self.weight = nn.Parameter(layout.tp.part(padded).clone())

    def sharded_state_dict(self, key_prefix: str = "", offsets: Offsets = ()) -> dict[str, Any]:
        # The padding depends on TP, so a checkpoint may have more rows than we do, or fewer.
        weight = super().sharded_state_dict(key_prefix, offsets)["weight"]
        return {"weight": replace(weight, allow_shape_mismatch=True)}


class WordEmbeddings(VocabularyTable):
    def forward(self, tokens: Tensor) -> Tensor:
        tp = self.layout.tp
        if tp.size == 1:
            return F.embedding(tokens, self.weight)
        rows = tokens - tp.rank * len(self.weight)
        is_ours = (rows >= 0) & (rows < len(self.weight))
        return summed(F.embedding(rows * is_ours, self.weight) * is_ours.unsqueeze(-1), tp)


class OutputLayer(VocabularyTable):
    def forward(self, hidden: Tensor) -> Tensor:
        tp = self.layout.tp
        logits = F.linear(shared(hidden, tp), self.weight)
        return logits if tp.size == 1 else gathered(logits, tp)[..., : self.vocab_size]


class Linear(ShardedModule):
    """A linear layer of a block. Megatron keeps FP8 scales beside each, and asks for them even when there are none."""

    weight_axis: int

    def __init__(self, whole: Tensor, layout: ParallelLayout) -> None:
        super().__init__(layout)
        self.weight = nn.Parameter(layout.tp.part(whole, self.weight_axis).clone(memory_format=torch.contiguous_format))

    def sharded_state_dict(self, key_prefix: str = "", offsets: Offsets = ()) -> dict[str, Any]:
        extra_state = ShardedObject(
            key_prefix + "_extra_state",
            None,
            global_shape=tuple(count for _, _, count in offsets) or (1,),
            global_offset=tuple(position for _, position, _ in offsets) or (0,),
            replica_id=(0, self.layout.tp.rank, self.layout.dp.rank),
        )
        return {**super().sharded_state_dict(key_prefix, offsets), "_extra_state": extra_state}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(prefix + "_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class RowParallelLinear(Linear):
    """Each rank reads its part of the input features, and the results are added up."""

    weight_axis = 1

    def forward(self, hidden: Tensor) -> Tensor:
        return summed(F.linear(hidden, self.weight), self.layout.tp)


class NormColumnParallelLinear(Linear):
    """RMSNorm, then each rank computes its part of the output features. One module, as in Transformer Engine."""

    weight_axis = 0

    def __init__(self, whole: Tensor, epsilon: float, layout: ParallelLayout) -> None:
        super().__init__(whole, layout)
        self.layer_norm_weight = nn.Parameter(torch.ones(whole.shape[1]))
        self.epsilon = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        normed = F.rms_norm(hidden, hidden.shape[-1:], self.layer_norm_weight, self.epsilon)
        return F.linear(shared(normed, self.layout.tp), self.weight)


def swiglu_factory(fused: ShardedTensor, offsets: Offsets, layout: ParallelLayout) -> ShardedTensorFactory:
    """Store a rank's fused ``[gate; up]`` rows as two shards: on disk all gate rows come before all up rows."""
    tp = layout.tp
    rows, columns = fused.local_shape
    half_shape, half_size = (rows // 2, columns), rows // 2 * columns

    def build(key: str, tensor: Tensor, replica_id: Any, flattened_range: slice | None) -> list[ShardedTensor]:
        shards = []
        for half in (0, 1):
            place = (*offsets, (len(offsets), half * tp.size + tp.rank, 2 * tp.size))
            options: dict[str, Any] = {"replica_id": replica_id, "prepend_axis_num": len(offsets)}
            if flattened_range is None:
                shards.append(ShardedTensor.from_rank_offsets(key, tensor.chunk(2)[half], *place, **options))
                continue
            # Optimizer state is a run of the flattened weight, which may reach into either half or both.
            first = flattened_range.start - half * half_size
            start, stop = max(first, 0), min(first + len(tensor), half_size)
            if start < stop:
                run = tensor[start - first : stop - first]
                options["flattened_range"] = slice(start, stop)
                shards.append(ShardedTensor.from_rank_offsets_flat(key, run, half_shape, *place, **options))
        return shards

    assert fused.data is not None
    return ShardedTensorFactory(fused.key, fused.data, build, torch.cat, fused.replica_id)
