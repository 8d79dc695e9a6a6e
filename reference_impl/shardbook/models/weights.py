"""Between Hugging Face's weights and Megatron's, by a family's table. Every tensor is accounted for."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from shardbook.errors import CheckpointError, some
from shardbook.geometry import Shape
from shardbook.models.keys import Tensors, respelled
from shardbook.models.settings import Settings
from shardbook.models.table import Family, Weight
from shardbook.tensors import LazyTensor, dtype_name, stack, zeros

_SLICE = re.compile(r"(.*)\[\d+\]")
#: Up to this many missing weights, it takes little time to list them all.
_MOST_MISSING = 100_000


class MismatchError(CheckpointError):
    """The weights are not those that the config describes."""

    #: Whether some of them have names that the config has no place for.
    has_unknown_names = False


class SurplusError(MismatchError):
    """All the weights that the config describes are there, and others too."""


class Placed(NamedTuple):
    """A row of a table, with the numbers of one layer and expert put into its names."""

    row: Weight
    megatron: str
    hf: list[str]


def placed_rows(family: Family, settings: Settings, stored: Mapping[str, LazyTensor] | None = None) -> list[Placed]:
    """Each weight that a model with these settings has, layer by layer. Far more than are `stored` are refused."""
    most = math.inf if stored is None else _MOST_MISSING + sum(math.prod(each.shape[:-2]) for each in stored.values())
    found = []
    for row in family.weights:
        megatron = respelled(row.megatron)
        for numbers in row.places(settings):
            names = [name.format(**numbers) for name in row.hf_names]
            found.append((numbers["layer"], Placed(row, megatron.format(**numbers), names)))
            if len(found) > most:
                raise MismatchError(
                    f"The checkpoint is not the {family.name} that its config describes: "
                    f"it lacks more than {_MOST_MISSING:,} weights. Check the config's numbers of layers and experts."
                )
    return [placed for _, placed in sorted(found, key=lambda each: each[0])]


def to_hf(family: Family, settings: Settings, weights: Mapping[str, LazyTensor]) -> Tensors:
    """Hugging Face's weights, from Megatron's with no vocabulary padding."""
    rows = placed_rows(family, settings, weights)
    require_names(family.name, [each.megatron for each in rows], weights)
    pairs: list[tuple[str, LazyTensor]] = []
    for row, name, hf_names in rows:
        _require_values(name, weights[name], row.part.shape_for(settings))
        pairs += zip(hf_names, row.unfuse(weights[name], settings), strict=True)
    require_names(family.name, [name for name, _ in pairs], dict(pairs))
    groups: dict[str, list[LazyTensor]] = {}
    for name, tensor in pairs:
        groups.setdefault(stored_name(name), []).append(tensor)
    alone = dict(pairs)
    return {name: alone[name] if name in alone else stack(group, 0, name) for name, group in groups.items()}


def stored_name(name: str) -> str:
    """The tensor that holds a weight: the weight itself, or the stack of experts that it is a slice of."""
    return match[1] if name.endswith("]") and (match := _SLICE.fullmatch(name)) else name


def _sliced(tensors: Mapping[str, LazyTensor], wanted: list[str], experts: int) -> Tensors:
    """`tensors`, with each stack of experts that is `wanted` in slices taken apart."""
    sliced = dict(tensors)
    for name in {stored_name(each) for each in wanted}.difference(wanted) & tensors.keys():
        stacked = sliced.pop(name)
        require_shape(name, stacked, (experts, *stacked.shape[1:]))
        sliced |= {f"{name}[{expert}]": stacked.select(0, expert) for expert in range(experts)}
    return sliced


def to_megatron(family: Family, settings: Settings, tensors: Mapping[str, LazyTensor]) -> Tensors:
    """Megatron's weights, from Hugging Face's under exactly the names of the table."""
    rows = placed_rows(family, settings, tensors)
    _require_distinct(family.name, [each.megatron for each in rows])
    wanted = [name for each in rows for name in each.hf]
    tensors = _sliced(tensors, wanted, settings["num_moe_experts"])
    require_names(family.name, wanted, tensors)
    weights, shapes = {}, dict[int, list[Shape]]()  # by row, since one row may serve thousands of experts
    for row, name, hf_names in rows:
        parts = [tensors[each] for each in hf_names]
        if id(row) not in shapes:
            fused = row.part.shape_for(settings)
            shapes[id(row)] = (
                [each.shape for each in row.unfuse(zeros(fused, parts[0].dtype), settings)] if fused else []
            )
        for hf_name, part, shape in zip(hf_names, parts, shapes[id(row)], strict=False):
            _require_values(hf_name, part, shape)
        if len({part.dtype for part in parts}) > 1:
            raise CheckpointError(
                f"{some(hf_names)} differ in dtype, so they cannot be fused. Choose one with --dtype."
            )
        weights[name] = row.fuse(parts, settings, name)
    return weights


def _require_distinct(model: str, names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise CheckpointError(f"The table of {model} has two rows for {Counter(names).most_common(1)[0][0]}.")


def require_names(model: str, expected: list[str], found: Collection[str]) -> None:
    _require_distinct(model, expected)
    missing, unknown = [name for name in expected if name not in found], sorted(set(found) - set(expected))
    problems = [f"it lacks {some(missing)}"] * bool(missing) + [f"it also has {some(unknown)}"] * bool(unknown)
    if problems:
        error = (MismatchError if missing else SurplusError)(
            f"The checkpoint is not the {model} that its config describes: {'; '.join(problems)}. "
            "Check the config, or convert --to safetensors, which keeps every tensor under its own name."
        )
        error.has_unknown_names = bool(unknown)
        raise error


def require_shape(name: str, tensor: LazyTensor, shape: Shape | None) -> None:
    if shape is not None and tensor.shape != shape:
        raise MismatchError(f"{name} has the shape {tensor.shape}, but the config makes it {shape}. Check the config.")


def _require_values(name: str, tensor: LazyTensor, shape: Shape | None) -> None:
    require_shape(name, tensor, shape)
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
        raise CheckpointError(
            f"{name} is {dtype_name(tensor.dtype)}: quantized codes, which mean nothing without their scales."
        )
