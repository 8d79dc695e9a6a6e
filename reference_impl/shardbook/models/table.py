"""What a model family's table is made of. Each row serves both directions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardbook.models.settings import Settings
from shardbook.tensors import Computed, LazyTensor, concatenate


@dataclass(frozen=True)
class Field:
    """A field of Hugging Face's config.json, and the Megatron setting that means the same.

    Args:
        name: The name in config.json.
        setting: The name of the setting, or None if Megatron has none. Then only `default` can be converted.
        default: What transformers assumes when the field is absent.
        values: The setting's value for each value of the field, if they are spelled differently.
    """

    name: str
    setting: str | None
    default: Any = None
    values: Mapping[Any, Any] | None = None


@dataclass(frozen=True)
class Weight:
    """A Megatron weight, and the Hugging Face weights that it is made of.

    Names may hold ``{layer}`` and ``{expert}``.

    Args:
        megatron: Megatron Core's name for it.
        hf: One name; or gate and up, for ``linear_fc1``; or query, key and value, for ``linear_qkv``. One name for
            ``linear_qkv`` is a weight with all queries, then all keys, then all values.
        transposed: Whether Hugging Face stores ``[in, out]``, where Megatron stores ``[out, in]``.
        only_if: A setting without which the weight does not exist.
    """

    megatron: str
    hf: str | tuple[str, ...]
    transposed: bool = False
    only_if: str | None = None

    @property
    def hf_names(self) -> tuple[str, ...]:
        """`hf`, always as a tuple."""
        return (self.hf,) if isinstance(self.hf, str) else self.hf


@dataclass(frozen=True)
class Family:
    """Everything that converting one architecture needs to know.

    Args:
        name: What people call it.
        model_type: The ``model_type`` in config.json.
        architecture: The transformers class.
        fixed: The settings that all its models have, where they are not Megatron's defaults.
        fields: The settings that config.json states.
        weights: Its weights.
        buffers: For tensors that are not weights, a regular expression for the name, and what they are.
        as_saved: A function that gives a state dict the names that ``save_pretrained`` would, if they differ.
    """

    name: str
    model_type: str
    architecture: str
    fixed: Mapping[str, Any]
    fields: Sequence[Field]
    weights: Sequence[Weight]
    buffers: Mapping[str, str] = field(default_factory=dict)
    as_saved: Callable[[dict[str, LazyTensor]], dict[str, LazyTensor]] = dict


def _qkv_rows(settings: Settings) -> tuple[int, int, int]:
    """How many query, key and value rows each KV group has."""
    head = settings["kv_channels"]
    return settings["num_attention_heads"] // settings["num_query_groups"] * head, head, head


def _cut(tensor: LazyTensor, lengths: Sequence[int]) -> list[LazyTensor]:
    return [tensor.narrow(0, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def interleave_qkv(parts: Sequence[LazyTensor], settings: Settings, name: str) -> LazyTensor:
    """Megatron's order: for each KV group, its query heads, its key head and its value head."""
    queries, keys, values = (part.split(0, settings["num_query_groups"]) for part in parts)
    return concatenate([rows for group in zip(queries, keys, values, strict=True) for rows in group], 0, name)


def separate_qkv(fused: LazyTensor, settings: Settings) -> list[LazyTensor]:
    """The inverse of `interleave_qkv`."""
    groups = [_cut(group, _qkv_rows(settings)) for group in fused.split(0, settings["num_query_groups"])]
    return [concatenate(rows) for rows in zip(*groups, strict=True)]


def _transposed(tensor: LazyTensor) -> LazyTensor:
    # Rows of the result are columns in the file. Reading sparsely skips what lies between them.
    view = tensor.permute(1, 0)
    return Computed(view.shape, view.dtype, lambda box: view.read_box(box, sparse=True), [tensor])


def fuse(row: Weight, parts: Sequence[LazyTensor], settings: Settings, name: str) -> LazyTensor:
    """The Megatron weight of a row, from its Hugging Face weights."""
    parts = [_transposed(part) if row.transposed else part for part in parts]
    if not row.megatron.endswith(("linear_qkv.weight", "linear_qkv.bias")):
        return concatenate(parts, 0, name)
    if len(parts) == 1:
        parts = _cut(parts[0], [rows * settings["num_query_groups"] for rows in _qkv_rows(settings)])
    return interleave_qkv(parts, settings, name)


def unfuse(row: Weight, weight: LazyTensor, settings: Settings) -> list[LazyTensor]:
    """The Hugging Face weights of a row, from its Megatron weight."""
    if not row.megatron.endswith(("linear_qkv.weight", "linear_qkv.bias")):
        parts = weight.split(0, len(row.hf_names))
    elif len(row.hf_names) == 1:
        parts = [concatenate(separate_qkv(weight, settings))]
    else:
        parts = separate_qkv(weight, settings)
    return [_transposed(part) if row.transposed else part for part in parts]
