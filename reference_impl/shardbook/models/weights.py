"""Between Hugging Face's weights and Megatron's, by a family's table. Every tensor is accounted for."""

import re
from collections.abc import Iterator, Mapping

from shardbook.errors import CheckpointError, some
from shardbook.models.ledger import Ledger
from shardbook.models.megatron import EMBEDDING, OUTPUT, axes_of, same_values
from shardbook.models.settings import Settings, axis_lengths
from shardbook.models.table import Family, Weight, fuse, unfuse
from shardbook.tensors import LazyTensor, dtype_name, zeros

Tensors = dict[str, LazyTensor]
TIED = "share_embeddings_and_output_weights"
_MOST_ROWS = 1_000_000


def _rows(family: Family, settings: Settings) -> Iterator[tuple[Weight, str, list[str]]]:
    """Each weight that a model with these settings has: its row, its Megatron name and its Hugging Face names."""
    layers, experts = settings["num_layers"], settings["num_moe_experts"] or 0
    if layers * max(experts, 1) > _MOST_ROWS:
        raise CheckpointError(
            f"The config asks for {layers:,} layers and {experts:,} experts, which is past the limit."
        )
    for layer in (None, *range(layers)):
        for row in family.weights:
            absent = (row.only_if and not settings.get(row.only_if)) or (row.megatron == OUTPUT and settings[TIED])
            if absent or ("{layer}" in row.megatron) == (layer is None):
                continue
            for expert in range(experts if "{expert}" in row.megatron else 1):
                name, *hf_names = (each.format(layer=layer, expert=expert) for each in (row.megatron, *row.hf_names))
                yield row, name, hf_names


def _require_names(family: Family, expected: list[str], found: Mapping[str, LazyTensor]) -> None:
    if len(set(expected)) < len(expected):
        twice = next(name for name in expected if expected.count(name) > 1)
        raise CheckpointError(f"The table of {family.name} has two rows for {twice}.")
    missing, unknown = [name for name in expected if name not in found], sorted(found.keys() - set(expected))
    problems = [f"it lacks {some(missing)}"] * bool(missing) + [f"it also has {some(unknown)}"] * bool(unknown)
    if problems:
        raise CheckpointError(
            f"The checkpoint is not the {family.name} that its config describes: {'; '.join(problems)}. "
            "Check the config, or convert --to safetensors, which keeps every tensor under its own name."
        )


def _expected_shape(name: str, settings: Settings) -> tuple[int, ...] | None:
    axes, lengths = axes_of(name), axis_lengths(settings)
    return axes and tuple(lengths[axis] for axis in axes)  # type: ignore[return-value]


def _require_shape(name: str, tensor: LazyTensor, shape: tuple[int, ...] | None) -> None:
    if shape is not None and tensor.shape != shape:
        raise CheckpointError(
            f"{name} has the shape {tensor.shape}, but the config makes it {shape}. Check the config."
        )
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
        raise CheckpointError(
            f"{name} is {dtype_name(tensor.dtype)}: quantized codes, which mean nothing without their scales."
        )


def require_shapes(weights: Mapping[str, LazyTensor], settings: Settings) -> None:
    """Refuse Megatron weights whose shapes are not those that the settings give."""
    for name, tensor in weights.items():
        _require_shape(name, tensor, _expected_shape(name, settings))


def to_hf(family: Family, settings: Settings, weights: Mapping[str, LazyTensor]) -> Tensors:
    """Hugging Face's weights, from Megatron's with no vocabulary padding."""
    rows = list(_rows(family, settings))
    _require_names(family, [name for _, name, _ in rows], weights)
    require_shapes(weights, settings)
    pairs = [
        pair for row, name, names in rows for pair in zip(names, unfuse(row, weights[name], settings), strict=True)
    ]
    _require_names(family, [name for name, _ in pairs], dict(pairs))
    return dict(pairs)


def to_megatron(family: Family, settings: Settings, tensors: Mapping[str, LazyTensor]) -> Tensors:
    """Megatron's weights, from Hugging Face's as `tidied` gives them."""
    rows = list(_rows(family, settings))
    _require_names(family, [name for _, _, names in rows for name in names], tensors)
    weights = {}
    for row, name, hf_names in rows:
        parts = [tensors[each] for each in hf_names]
        if shape := _expected_shape(name, settings):
            for hf_name, part, model in zip(
                hf_names, parts, unfuse(row, zeros(shape, parts[0].dtype), settings), strict=True
            ):
                _require_shape(hf_name, part, model.shape)
        if len({part.dtype for part in parts}) > 1:
            raise CheckpointError(
                f"{some(hf_names)} differ in dtype, so they cannot be fused. Choose one with --dtype."
            )
        weights[name] = fuse(row, parts, settings, name)
    return weights


def _hf_name(family: Family, megatron: str) -> str:
    return next((row.hf_names[0] for row in family.weights if row.megatron == megatron), "")


def tidied(family: Family, tensors: Mapping[str, LazyTensor], tied: bool, ledger: Ledger) -> Tensors:
    """Hugging Face weights under the names of the family's class, with no buffers and no copy of a tied embedding."""
    embedding, head = _hf_name(family, EMBEDDING), _hf_name(family, OUTPUT)
    base, _, inner = embedding.partition(".")
    stored = next((name for name in tensors if f".{name}".endswith(f".{inner}")), embedding)
    if stored == inner:  # saved from the base model, which has no head
        named = {name if name == head else f"{base}.{name}": tensor for name, tensor in tensors.items()}
    else:  # perhaps inside a wrapper, such as a Lightning module
        wrapper = stored.removesuffix(embedding) if stored.endswith(embedding) else ""
        named = {name.removeprefix(wrapper): tensor for name, tensor in tensors.items()}
    if len(named) != len(tensors):
        raise CheckpointError(f"Some weights are stored both with and without the prefix of {stored}.")
    named = family.as_saved(named)
    for pattern, reason in family.buffers.items():
        named = without(named, pattern, reason, ledger)
    if tied and head in named and embedding not in named:
        named[embedding] = named.pop(head)
    if tied and head in named and same_values(named[head], named[embedding]):
        named = without(named, f"^{re.escape(head)}$", "a copy of the tied embedding", ledger)
    return named


def has_own_head(family: Family, tensors: Mapping[str, LazyTensor]) -> bool:
    return _hf_name(family, OUTPUT) in tensors


def without(tensors: Mapping[str, LazyTensor], pattern: str, reason: str, ledger: Ledger) -> Tensors:
    """The tensors whose names do not match `pattern`. The others are dropped for `reason`."""
    matches = re.compile(pattern).search
    ledger.drop((name for name in tensors if matches(name)), reason)
    return {name: tensor for name, tensor in tensors.items() if not matches(name)}
