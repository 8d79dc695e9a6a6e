"""The weights of Megatron's GPT: their shapes, how ranks split them, and the spellings of their keys.

Tables use one spelling: Megatron Core's, with no prefix, and with a number for each layer and expert.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardbook.errors import CheckpointError, some
from shardbook.models.settings import is_gated
from shardbook.tensors import LazyTensor, concatenate, stack

__all__ = ["Split", "is_gated", "is_gpt", "split_rule"]

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
#: The copy of a tied embedding that a legacy model keeps on its last pipeline stage.
TIED_COPY = "word_embeddings.weight"

#: The axes of a weight, by the end of its name.
_AXES = {
    "word_embeddings.weight": ("vocabulary", "hidden"),
    "position_embeddings.weight": ("positions", "hidden"),
    "output_layer.weight": ("vocabulary", "hidden"),
    "linear_qkv.weight": ("qkv", "hidden"),
    "linear_qkv.bias": ("qkv",),
    "linear_proj.weight": ("hidden", "heads"),
    "linear_proj.bias": ("hidden",),
    "linear_fc1.weight": ("fc1", "hidden"),
    "linear_fc1.bias": ("fc1",),
    "linear_fc1.weight_w": ("ffn", "hidden"),
    "linear_fc1.weight_v": ("ffn", "hidden"),
    "linear_fc1.bias_v": ("ffn",),
    "linear_fc2.weight": ("hidden", "ffn"),
    "linear_fc2.bias": ("hidden",),
    "router.weight": ("experts", "hidden"),
    "layer_norm_weight": ("hidden",),
    "layer_norm_bias": ("hidden",),
    "final_layernorm.weight": ("hidden",),
    "final_layernorm.bias": ("hidden",),
    "q_layernorm.weight": ("head",),
    "k_layernorm.weight": ("head",),
}
_SPLIT_AXES = ("vocabulary", "qkv", "heads", "fc1", "ffn")

_PREFIX = re.compile(r"(?:(?:model|module|_orig_mod)\.)*")
_RESPELLINGS = [
    (re.compile(old), new)
    for old, new in (
        (r"^language_model\.(encoder|transformer)\.", "decoder."),
        (r"^language_model\.", ""),
        (r"^word_embeddings_for_head\.", "word_embeddings."),
        (r"\.final_norm\.", ".final_layernorm."),
        (r"\.(self_)?attention\.query_key_value\.", ".self_attention.linear_qkv."),
        (r"\.(self_)?attention\.dense\.", ".self_attention.linear_proj."),
        (r"\.dense_h_to_4h_2\.(weight|bias)$", r".linear_fc1.\1_v"),
        (r"\.dense_h_to_4h\.", ".linear_fc1."),
        (r"\.dense_4h_to_h\.", ".linear_fc2."),
        (r"\.input_(?:layer)?norm\.(weight|bias)$", r".self_attention.linear_qkv.layer_norm_\1"),
        (r"\.(?:post_attention|pre_mlp)_(?:layer)?norm\.(weight|bias)$", r".mlp.linear_fc1.layer_norm_\1"),
        (r"\.experts\.experts\.", ".experts.local_experts."),
        (r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$", r".experts.local_experts.\2.\1"),
    )
]
# Where a distributed checkpoint leaves out a number, and has an axis in its place.
_STACKED = re.compile(r"(?<=\.layers\.)(?!\d)|(?<=\.local_experts\.)(?!\d)")
_NUMBER = re.compile(r"(?:(?<=\.layers\.)|(?<=\.local_experts\.))(\d{1,9})\.")
_MOST_SLICES = 1_000_000


def prefix_of(name: str) -> str:
    """What a framework put in front of a key, such as ``model.module.``."""
    return name[: _PREFIX.match(name).end()]  # type: ignore[union-attr]


def respelled(name: str) -> str:
    """Megatron Core's spelling of a key, without its prefix."""
    name = name.removeprefix(prefix_of(name))
    for old, new in _RESPELLINGS:
        name = old.sub(new, name)
    return name


def is_gpt(names: Iterable[str]) -> bool:
    """Whether these are the keys of a Megatron GPT, and not of a BERT or T5 built from the same layers."""
    names = [name for name in names if "optimizer." not in name]
    if not any(name.endswith("word_embeddings.weight") for name in names):
        return False
    spelled = set(map(respelled, names))
    others = ("encoder.", "pooler.", "binary_head.", "lm_head.")
    has_layers = any(name.startswith("decoder.layers.") and ".linear_qkv." in name for name in spelled)
    return EMBEDDING in spelled and has_layers and not any(name.startswith(others) for name in spelled)


def is_stacked(names: Iterable[str]) -> bool:
    """Whether one key holds all layers."""
    return any("decoder.layers." in name and _STACKED.search(name) for name in names)


def axes_of(name: str) -> tuple[str, ...] | None:
    """What each axis of a weight counts, if it is one that we know."""
    parts = respelled(name).split(".")
    return _AXES.get(".".join(parts[-2:])) or _AXES.get(parts[-1])


class Split(NamedTuple):
    """How tensor parallelism cuts a weight: `axis` holds `blocks` equal blocks, and each rank has a slice of each."""

    axis: int
    blocks: int = 1

    def split(self, tensor: LazyTensor, tp: int, name: str = "a tensor") -> list[LazyTensor]:
        """Each rank's part."""
        if tensor.ndim <= self.axis or tensor.shape[self.axis] % (self.blocks * tp):
            raise CheckpointError(
                f"{name} has the shape {tensor.shape}, and TP={tp} needs its axis {self.axis} "
                f"to be a multiple of {self.blocks * tp}."
            )
        slices = tensor.split(self.axis, self.blocks * tp)
        return [concatenate(slices[rank::tp], self.axis, name) for rank in range(tp)]

    def merge(self, parts: Sequence[LazyTensor], name: str = "a tensor") -> LazyTensor:
        """The whole tensor, from each rank's part."""
        blocks = [part.split(self.axis, self.blocks) for part in parts]
        return concatenate([each[block] for block in range(self.blocks) for each in blocks], self.axis, name)


def split_rule(name: str, gated: bool) -> Split | None:
    """How ranks split the weight of one layer, or None if each has all of it."""
    for axis, counts in enumerate(axes_of(name) or ()):
        if counts in _SPLIT_AXES:
            return Split(axis, 2 if counts == "fc1" and gated else 1)
    return None


def _numbered(name: str, index: Iterable[int]) -> str:
    numbers = iter(index)
    return _STACKED.sub(lambda _: f"{next(numbers)}.", name)


def unstacked(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The weights in the tables' spelling, from any other."""
    weights: dict[str, LazyTensor] = {}
    origins: dict[str, str] = {}
    for stored, tensor in tensors.items():
        name = respelled(stored)
        counts = tensor.shape[: (depth := len(_STACKED.findall(name)))]
        if len(counts) < depth or not 0 < torch.Size(counts).numel() <= _MOST_SLICES:
            raise CheckpointError(f"{stored} should stack layers on its first axis, but has the shape {tensor.shape}.")
        for index in itertools.product(*map(range, counts)):
            key, part = _numbered(name, index), tensor
            for number in index:
                part = part.select(0, number)
            # `stacked` writes a norm under two names. Anything else that comes twice is ambiguous.
            if key in weights and not (".layer_norm_" in key and same_values(weights[key], part)):
                raise CheckpointError(f"Both {origins[key]} and {stored} hold {key}, so it is not clear which to use.")
            weights[key], origins[key] = part, stored
    for name in [name for name in weights if name.endswith(("linear_fc1.weight_v", "linear_fc1.bias_v"))]:
        fused = name.removesuffix("_v")
        gates = [each for each in (f"{fused}_w", fused) if each in weights]
        if len(gates) != 1:
            raise CheckpointError(f"{name} holds up rows, but there is no one tensor with the gate rows for them.")
        weights[fused] = concatenate([weights.pop(gates[0]), weights.pop(name)], 0, fused)
    return weights


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are equal. It reads both, up to the first difference."""
    if first is second or first.shape != second.shape:
        return first is second
    return all(torch.equal(block, second.read_box(box).to(first.dtype)) for box, block in first.blocks())


def _moe_norm(name: str, names: Mapping[str, Any]) -> str:
    """Transformer Engine fuses the second norm into the MLP only where there is no router."""
    layer, found, kind = name.partition("mlp.linear_fc1.layer_norm_")
    return f"{layer}pre_mlp_layernorm.{kind}" if found and f"{layer}mlp.router.weight" in names else name


def state_dict_keys(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The weights under the names of the model's ``state_dict``."""
    return {_moe_norm(name, weights): tensor for name, tensor in weights.items()}


def _grids(names: Iterable[str]) -> dict[str, dict[tuple[int, ...], str]]:
    """For each stacked key, the name at each (layer, expert)."""
    grids: dict[str, dict[tuple[int, ...], str]] = {}
    for name in names:
        key = _NUMBER.sub("", name).replace(".local_experts.", ".experts.")
        grids.setdefault(key, {})[tuple(map(int, _NUMBER.findall(name)))] = name
    return grids


def _grid_shape(key: str, grid: Mapping[tuple[int, ...], str], layers: int) -> tuple[int, ...]:
    shape = tuple(max(column) + 1 for column in zip(*grid, strict=True))
    if len(grid) != torch.Size(shape).numel() or shape[:1] not in ((), (layers,)):
        raise CheckpointError(
            f"{key} cannot be stacked over {layers} layers, because it exists only as {some(grid.values())}."
        )
    return shape


def count_layers(weights: Iterable[str]) -> int:
    return max((int(match[1]) + 1 for name in weights if (match := _NUMBER.search(name))), default=0)


def stacked(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The weights under the keys of a distributed checkpoint."""
    tensors, layers = {}, count_layers(weights)
    for key, grid in _grids(weights).items():
        shape = _grid_shape(key, grid, layers)
        parts = [weights[grid[index]] for index in sorted(grid)]
        for count in reversed(shape):
            parts = [stack(parts[start : start + count], 0, key) for start in range(0, len(parts), count)]
        tensors[key] = parts[0]
    # Megatron's local layer spec asks for one name of this norm, and its Transformer Engine spec for the other.
    return tensors | state_dict_keys(tensors)


def unstacked_extra_state(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The ``_extra_state`` entries among `objects`, in the tables' spelling."""
    entries = {}
    for name, value in objects.items():
        if match := re.fullmatch(r"(.*\._extra_state)(?:/shard_([\d.]+)_[\d.]+)?", name):
            index = [int(number) for number in (match[2] or "").split(".") if number]
            entries[_numbered(respelled(match[1]), [*index, 0, 0])] = value
    return entries


def stacked_extra_state(weights: Mapping[str, LazyTensor], entries: Mapping[str, Any]) -> dict[str, Any]:
    """The sharded objects that GPTModel asks for: one for each linear layer, None unless `entries` has it."""
    linear = re.compile(r"\.linear_(qkv|proj|fc1|fc2)\.weight$")
    every = {name.removesuffix("weight") + "_extra_state": None for name in weights if linear.search(name)}
    every.update(entries)
    objects: dict[str, Any] = {}
    layers = count_layers(weights)
    for key, grid in _grids(every).items():
        shape = _grid_shape(key, grid, layers) or (1,)
        for index, name in grid.items():
            objects[f"{key}/shard_{'.'.join(map(str, index or (0,)))}_{'.'.join(map(str, shape))}"] = every[name]
    return objects
