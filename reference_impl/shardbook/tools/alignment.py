"""Bring two checkpoints of one model under the same names, changing as little as will do."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.formats.qnemo import dequantized
from shardbook.models import megatron
from shardbook.models.config import find_family, with_defaults
from shardbook.models.optimizer import PER_WEIGHT_STATE, is_optimizer_state, without_optimizer
from shardbook.tensors import LazyTensor, concatenate, stack
from shardbook.tools.convert.translation import as_hf, for_format

Tensors = dict[str, LazyTensor]
# Fields that describe the file or the layout, and not the model.
_INCIDENTAL = re.compile(r"\w+_version|_name_or_path|(torch_)?dtype|\w+_parallel_size|mapping|producer|rank")


def is_extra_state(name: str) -> bool:
    return "_extra_state" in name


def weights_of(checkpoint: Checkpoint) -> Tensors:
    """The model's parameters and buffers."""
    tensors = checkpoint.tensors.items()
    return {name: tensor for name, tensor in tensors if not is_optimizer_state(name) and not is_extra_state(name)}


def layers_of(name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    """Each layer of a tensor that stacks them, as ``name[3]``, or else the tensor itself."""
    if tensor.ndim > 1 and tensor.numel and tensor.shape[0] <= 4096 and re.search(r"(^|\.)layers\.(?!\d)", name):
        yield from ((f"{name}[{layer}]", tensor.select(0, layer)) for layer in range(tensor.shape[0]))
    else:
        yield name, tensor


def _shapes(checkpoint: Checkpoint) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tensor.shape) for name, tensor in weights_of(checkpoint).items()}


def _unstacked(checkpoint: Checkpoint) -> Checkpoint:
    """With no wrapper's prefix, and a name for each layer."""
    groups: dict[str, Tensors] = {"": weights_of(checkpoint)}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if state := PER_WEIGHT_STATE.fullmatch(name):
            groups.setdefault(state[1], {})[state[2]] = tensor
        elif name not in groups[""]:
            tensors[name] = tensor
    tensors |= {kind + name: each for kind in groups for name, each in megatron.unstacked(groups[kind]).items()}
    return replace(checkpoint, tensors=tensors)


def _quietly(convert: Callable[..., Checkpoint], *args: Any, **kwargs: Any) -> Checkpoint:
    """A conversion that is only looked at, so that its warnings about the output do not apply."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)
        return convert(*args, **kwargs)


def _as_hf(checkpoint: Checkpoint, other: Checkpoint, config: Any = None) -> Checkpoint:
    """Under Hugging Face's names. One that records no architecture borrows that of `other`."""
    if checkpoint.format == "qnemo":
        return dequantized(checkpoint, torch.float32)
    try:
        return _quietly(as_hf, checkpoint)
    except CheckpointError:
        if checkpoint.config or "args" in checkpoint.common:
            raise
        return _quietly(as_hf, checkpoint, config or _quietly(as_hf, other).config)


def aligned(a: Checkpoint, b: Checkpoint, config: Any = None) -> tuple[Checkpoint, Checkpoint, tuple[str, ...]]:
    """`a` and `b` under the names that match best and with comparable configs, and notes on what that took."""
    translated, obstacles = [a, b], []
    for index, (one, other) in enumerate(((a, b), (b, a))):
        try:
            translated[index] = _as_hf(one, other, config)
        except CheckpointError as error:
            obstacles.append(str(error))
    ways: list[tuple[Checkpoint, Checkpoint, tuple[str, ...]]] = [(a, b, ())]
    if _shapes(a) != _shapes(b):
        with contextlib.suppress(CheckpointError):
            ways.append((_unstacked(a), _unstacked(b), ("Compared layer by layer, with no prefix such as `model.`.",)))
        note = "Compared under Hugging Face's names: the weights only, without vocabulary padding."
        ways.append((without_optimizer(translated[0]), without_optimizer(translated[1]), (note,)))
    ours, theirs, notes = max(ways, key=lambda way: _likeness(way[0], way[1]))
    if obstacles and not ours.tensors.keys() & theirs.tensors.keys():
        notes += (f"No name is in both, and the model tables could not match them: {obstacles[0]}",)

    comparable = a.config and b.config and _dialect(a.config) == _dialect(b.config)
    if comparable and (obstacles or (ours is a and a.format == b.format)):
        configs = [_essential(a.config), _essential(b.config)]
    elif not obstacles:
        configs = [_essential(each.config, table_only=True) for each in translated]
    else:
        configs = [{}, {}]
        notes += ("The configs are of different kinds, and were not compared.",) if a.config and b.config else ()
    return replace(ours, config=configs[0]), replace(theirs, config=configs[1]), notes


def _likeness(a: Checkpoint, b: Checkpoint) -> float:
    ours, theirs = _shapes(a), _shapes(b)
    return len(ours & theirs) / max(1, len(ours | theirs))


def _dialect(config: Mapping[str, Any]) -> set[str]:
    return {"model_type", "_target_", "architecture"} & config.keys()


def _essential(config: Mapping[str, Any], table_only: bool = False) -> dict[str, Any]:
    """The fields that say what the model computes. Across formats, only those in its table have a counterpart."""
    if family := find_family(config):
        config = with_defaults(config)
        if table_only:
            return {
                name: config[name] for name in ("model_type", *(each.name for each in family.fields if each.setting))
            }
    return {name: value for name, value in config.items() if not _INCIDENTAL.fullmatch(str(name))}


def weights_like(checkpoint: Checkpoint, model: Checkpoint) -> Tensors:
    """The weights of `checkpoint` under the names that `model` stores them by or, failing that, under their own."""
    if _shapes(checkpoint) != _shapes(model):
        for translate in (_restacked, _through_tables):
            with contextlib.suppress(CheckpointError, KeyError):
                weights = translate(checkpoint, model)
                if {(name, tensor.shape) for name, tensor in weights.items()} == _shapes(model):
                    return weights
    return weights_of(checkpoint)


def _restacked(checkpoint: Checkpoint, model: Checkpoint) -> Tensors:
    return _spelled_like(megatron.unstacked(weights_of(checkpoint)), model)


def _spelled_like(layers: Tensors, model: Checkpoint) -> Tensors:
    """Undo `megatron.unstacked`, in the spelling that `model` uses."""
    stored = weights_of(model)
    if layers.keys() != megatron.unstacked(stored).keys():
        return layers
    weights = {}
    for name, tensor in stored.items():
        if half := re.fullmatch(r"(.*linear_fc1\.\w+)_([wv])", megatron.respelled(name)):
            weights[name] = layers[half[1]].split(0, 2)["wv".index(half[2])]
            continue
        slices = megatron.unstacked({name: tensor})
        parts = [layers[key] for key in slices]
        if any(layers[key].shape != part.shape for key, part in slices.items()):
            return layers
        weights[name] = parts[0] if parts[0].shape == tensor.shape else stack(parts, 0, name).reshape(tensor.shape)
    return weights


def _through_tables(checkpoint: Checkpoint, model: Checkpoint) -> Tensors:
    ours, theirs = _as_hf(checkpoint, model), _as_hf(model, checkpoint)
    if _shapes(ours) != _shapes(theirs):
        return weights_of(ours)
    stored = weights_of(model)
    if not megatron.is_gpt(stored):
        # The tables only rename these. What they leave out is a buffer, or the copy of a tied embedding.
        renamed = {id(tensor): ours.tensors[name] for name, tensor in theirs.tensors.items()}
        embedding = next(each for name, each in ours.tensors.items() if re.search(r"\.(embed_tokens|wte)\.", name))
        return {
            name: renamed.get(id(tensor), embedding if name.endswith("lm_head.weight") else tensor)
            for name, tensor in stored.items()
        }
    layers = megatron.unstacked(weights_of(_quietly(for_format, ours, "torch_dist")))
    padded, rows = megatron.unstacked(stored), theirs.config["vocab_size"]
    for name in {megatron.EMBEDDING, megatron.OUTPUT} & layers.keys():
        padding = padded[name].narrow(0, rows, padded[name].shape[0] - rows).to(layers[name].dtype)
        layers[name] = concatenate([layers[name].narrow(0, 0, rows), padding], 0, name)
    return _spelled_like(layers, model)
