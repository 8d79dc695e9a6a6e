"""The many spellings of a Megatron GPT's keys, and the way from any of them to the tables' spelling and back.

Tables use Megatron Core's names, with no prefix, and with a number for each layer and expert.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from shardbook.errors import CheckpointError, some
from shardbook.tensors import LazyTensor, bytes_of, concatenate, stack

Tensors = dict[str, LazyTensor]
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
#: The copy of a tied embedding that a legacy model keeps on its last pipeline stage.
TIED_COPY = "word_embeddings.weight"
#: One of the two matrices of a LoRA, in the tables' spelling.
FACTOR = re.compile(r"(?P<module>.+)\.adapter\.(?:adapter_(?P<part>\w+)\.)?linear_(?P<side>in|out)\.weight")

_PREFIX = re.compile(r"^(?:(?:model|module|_orig_mod)\.)*")
_RESPELLINGS = [
    (re.compile(old), new)
    for old, new in (
        (r"^language_model\.(encoder|transformer)\.", "decoder."),
        (r"^language_model\.", ""),
        (r"^word_embeddings_for_head\.", "word_embeddings."),
        (r"\.final_norm\.", ".final_layernorm."),
        (r"\.mtp_model_layer\.", ".transformer_layer."),
        (r"\.(self_)?attention\.query_key_value\.", ".self_attention.linear_qkv."),
        (r"\.(self_)?attention\.dense\.", ".self_attention.linear_proj."),
        (r"\.dense_h_to_4h_2\.(weight|bias)$", r".linear_fc1.\1_v"),
        (r"\.dense_h_to_4h\.", ".linear_fc1."),
        (r"\.dense_4h_to_h\.", ".linear_fc2."),
        (r"\.input_(?:layer)?norm\.(weight|bias)$", r".self_attention.linear_qkv.layer_norm_\1"),
        (r"\.(?:post_attention|pre_mlp)_(?:layer)?norm\.(weight|bias)$", r".mlp.linear_fc1.layer_norm_\1"),
        (r"\.linear_(q|kv)_up_proj\.layer_norm_", r".\1_layernorm."),
        (r"\.adapter_layer\.lora_kqv_adapter\.", ".linear_qkv.adapter."),
        (r"\.adapter_layer\.lora_dense_attention_adapter\.", ".linear_proj.adapter."),
        (r"\.adapter_layer\.lora_hto4h_adapter\.", ".linear_fc1.adapter."),
        (r"\.adapter_layer\.lora_4htoh_adapter\.", ".linear_fc2.adapter."),
        (r"\.experts\.experts\.", ".experts.local_experts."),
        (r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$", r".experts.local_experts.\2.\1"),
    )
]
#: A norm's name when it stands alone, and the linear layer that Transformer Engine fuses it into.
_NORM_HOSTS = {
    "input_layernorm": "self_attention.linear_qkv",
    "pre_mlp_layernorm": "mlp.linear_fc1",
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
}
_LATENT_ATTENTION = "self_attention.linear_kv_up_proj.weight"
# Where a distributed checkpoint leaves out a number, and has an axis in its place.
_STACKED = re.compile(r"(?<=\.layers\.)(?!\d)|(?<=\.local_experts\.)(?!\d)")
_LAYER_NUMBER, _EXPERT_NUMBER = r"(?<=^decoder\.layers\.)", r"(?<=\.local_experts\.)"
_MOST_SLICES = 1_000_000


@functools.lru_cache(1 << 12)  # a stacked key is asked for once for each layer and expert
def respelled(name: str) -> str:
    """The tables' spelling of a key. A prefix that a framework put in front, such as ``model.module.``, is removed."""
    name = _PREFIX.sub("", name)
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


def has_latent_attention(names: Iterable[str]) -> bool:
    return any(name.endswith(_LATENT_ATTENTION) for name in names)


def is_stacked(names: Iterable[str]) -> bool:
    """Whether one key holds all layers."""
    return any("decoder.layers." in name and _STACKED.search(name) for name in names)


def is_gain(name: str) -> bool:
    """Whether this is the weight by which a norm multiplies."""
    return name.endswith(("layer_norm_weight", "norm.weight"))


def count_layers(weights: Iterable[str]) -> int:
    numbers = map(re.compile(_LAYER_NUMBER + r"\d{1,9}").search, weights)
    return max((int(number[0]) + 1 for number in numbers if number), default=0)


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are equal. It reads both, up to the first difference."""
    if first is second or first.shape != second.shape:
        return first is second
    pairs = ((block, second.read_box(box).to(first.dtype)) for box, block in first.blocks(1 << 19))
    # Comparing bytes is several times quicker, and finds NaN equal to itself. The values settle zeros of either sign.
    return all(bytes(bytes_of(a)) == bytes(bytes_of(b)) or torch.equal(a, b) for a, b in pairs)


def _numbered(name: str, index: Iterable[int]) -> str:
    return _template(name).format(*index)


@functools.lru_cache(1 << 12)
def _template(name: str) -> str:
    return _STACKED.sub("{}.", name.replace("{", "{{").replace("}", "}}"))


def slices(stored: str, tensor: LazyTensor) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tables' name and the index of each weight in a tensor that may stack layers and experts."""
    name = respelled(stored)
    counts = tensor.shape[: (depth := len(_STACKED.findall(name)))]
    if len(counts) < depth or not 0 < torch.Size(counts).numel() <= _MOST_SLICES:
        raise CheckpointError(f"{stored} should stack layers on its first axis, but has the shape {tensor.shape}.")
    return ((_numbered(name, index), index) for index in itertools.product(*map(range, counts)))


def unstacked(tensors: Mapping[str, LazyTensor]) -> Tensors:
    """The weights in the tables' spelling, from any other."""
    weights: Tensors = {}
    origins: dict[str, str] = {}
    for stored, tensor in tensors.items():
        for key, index in slices(stored, tensor):
            part = tensor.at(index)
            # `stacked` writes a norm under two names. Anything else that comes twice is ambiguous.
            if key in weights and not ("norm" in key and same_values(weights[key], part)):
                raise CheckpointError(f"Both {origins[key]} and {stored} hold {key}, so it is not clear which to use.")
            weights[key], origins[key] = part, stored
    for name in [name for name in weights if name.endswith(("linear_fc1.weight_v", "linear_fc1.bias_v"))]:
        fused = name.removesuffix("_v")
        gates = [each for each in (f"{fused}_w", fused) if each in weights]
        if len(gates) != 1:
            raise CheckpointError(f"{name} holds up rows, but there is no one tensor with the gate rows for them.")
        weights[fused] = concatenate([weights.pop(gates[0]), weights.pop(name)], 0, fused)
    return weights


def stacked_like(layers: Mapping[str, LazyTensor], stored: Mapping[str, LazyTensor]) -> Tensors:
    """Undo `unstacked`, in the spelling of `stored`."""
    weights = {}
    for name, tensor in stored.items():
        if half := re.fullmatch(r"(.*linear_fc1\.\w+)_([wv])", respelled(name)):
            weights[name] = layers[half[1]].split(0, 2)["wv".index(half[2])]
        else:
            parts = [layers[key] for key in unstacked({name: tensor})]
            is_whole = parts[0].shape == tensor.shape
            weights[name] = parts[0] if is_whole else stack(parts, 0, name).reshape(tensor.shape)
    return weights


def _spec_names(name: str, names: Collection[str], norms_apart: bool) -> tuple[str, str]:
    """The key by which Megatron's local layer spec asks for a weight, and the key of its Transformer Engine spec."""
    for norm, host in _NORM_HOSTS.items() if "norm" in name else ():
        if match := re.fullmatch(rf"(.*\.)(?:{norm}\.|{host}\.layer_norm_)(weight|bias)", name):
            layer, alone, fused = match[1], f"{match[1]}{norm}.{match[2]}", f"{match[1]}{host}.layer_norm_{match[2]}"
            if norms_apart:
                return alone, alone
            # With ordinary attention, the local spec borrows the fused names for its checkpoints.
            local = alone if layer + _LATENT_ATTENTION in names else name
            return local, fused if f"{layer}{host}.weight" in names else alone
    return name, name


def state_dict_keys(weights: Mapping[str, LazyTensor], norms_apart: bool = False) -> Tensors:
    """The weights under the names of a Transformer Engine model's ``state_dict``.

    With `norms_apart`, its layer spec fuses no norm into a linear layer.
    """
    return {_spec_names(name, weights, norms_apart)[1]: tensor for name, tensor in weights.items()}


def _grids(names: Collection[str], layers: int | None) -> Iterable[tuple[str, tuple[int, ...], dict[Any, str]]]:
    """Each stacked key, the lengths of its new axes, and the name at each index. No `layers` stacks only experts."""
    number = re.compile(rf"(?:{_EXPERT_NUMBER}{f'|{_LAYER_NUMBER}' if layers else ''})(\d{{1,9}})\.")
    grids: dict[str, dict[Any, str]] = {}
    for name in names:
        key = number.sub("", name).replace(".local_experts.", ".experts.")
        grids.setdefault(key, {})[tuple(map(int, number.findall(name)))] = name
    for key, grid in grids.items():
        shape = tuple(max(column) + 1 for column in zip(*grid, strict=True))
        lacks_layers = layers and key.startswith("decoder.layers.") and shape[0] != layers
        if lacks_layers or len(grid) != torch.Size(shape).numel():
            raise CheckpointError(f"{key} cannot be stacked, because it exists only as {some(grid.values())}.")
        yield key, shape, grid


def stacked(weights: Mapping[str, LazyTensor], by_layer: bool, norms_apart: bool = False) -> Tensors:
    """The weights under the keys of a distributed checkpoint. With `by_layer`, each layer keeps keys of its own."""
    tensors = {}
    for key, shape, grid in _grids(weights, None if by_layer else count_layers(weights)):
        parts = [weights[grid[index]] for index in sorted(grid)]
        for count in reversed(shape):
            parts = [stack(parts[start : start + count], 0, key) for start in range(0, len(parts), count)]
        tensors[key] = parts[0]
    # Where the two layer specs ask for a norm by different keys, it is written under both.
    local = {_spec_names(key, tensors, norms_apart)[0]: tensor for key, tensor in tensors.items()}
    return local | state_dict_keys(tensors, norms_apart)


def unstacked_extra_state(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The ``_extra_state`` entries among `objects`, in the tables' spelling."""
    entries = {}
    for name, value in objects.items():
        if match := re.fullmatch(r"(.*\._extra_state)(?:/shard_([\d.]+)_[\d.]+)?", name):
            index = [int(number) for number in (match[2] or "").split(".") if number]
            entries[_numbered(respelled(match[1]), [*index, 0, 0])] = value
    return entries


def stacked_extra_state(
    weights: Mapping[str, LazyTensor], entries: Mapping[str, Any], by_layer: bool, norms_apart: bool = False
) -> dict[str, Any]:
    """The sharded objects that GPTModel asks for: one for each module with extra state, None unless in `entries`."""
    has_state = re.compile(r"\.(linear_\w+|eh_proj|\w+norm)\.weight$")
    modules = [name.removesuffix("weight") for name in state_dict_keys(weights, norms_apart) if has_state.search(name)]
    modules += [name.replace("linear_proj", "core_attention") for name in modules if name.endswith(".linear_proj.")]
    every = dict.fromkeys(f"{module}_extra_state" for module in modules) | dict(entries)
    objects: dict[str, Any] = {}
    for key, shape, grid in _grids(every, None if by_layer else count_layers(weights)):
        for index, name in grid.items():
            place, of = (".".join(map(str, numbers)) for numbers in (index or (0,), shape or (1,)))
            objects[f"{key}/shard_{place}_{of}"] = every[name]
    return objects
