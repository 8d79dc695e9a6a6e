"""Bring two checkpoints of one model under the same names, decoding no further than that takes."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.models import adapters, keys
from shardbook.models.dialects import hf, megatron
from shardbook.models.hf_config import find_family, hf_config, settings_of, with_defaults
from shardbook.models.keys import EMBEDDING, OUTPUT, Tensors
from shardbook.models.known_settings import HARMLESS_IN_HF, changes_in
from shardbook.models.ledger import Ledger
from shardbook.models.model import Request, carried_config, with_gains_shifted
from shardbook.models.optimizer import is_optimizer_state, per_weight_state, without_optimizer
from shardbook.models.quantized import quantized_names
from shardbook.models.record import record_of
from shardbook.models.settings import ZERO_CENTRED, Settings, differences, with_one_width, with_yarn_in_full
from shardbook.tensors import LazyTensor, concatenate
from shardbook.tools.convert.given_config import read_config
from shardbook.tools.convert.translation import Config, as_hf

# Fields that describe the file or the layout, and not the model.
_INCIDENTAL = re.compile(r"\w+_version|_name_or_path|(torch_)?dtype|\w+_parallel_size|mapping|producer|rank")
_BY_LAYER = "Compared layer by layer, with no prefix such as `model.`."
_AS_HF = "Compared under Hugging Face's names: the weights only, without vocabulary padding."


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


def _shapes(weights: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _are_alike(a: Checkpoint, b: Checkpoint) -> bool:
    return _shapes(weights_of(a)) == _shapes(weights_of(b))


def _by_layer(checkpoint: Checkpoint) -> Checkpoint:
    """With no wrapper's prefix, and a name for each layer of each weight and moment."""
    groups: dict[tuple[str, str], Tensors] = {("", ""): weights_of(checkpoint)}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if state := per_weight_state(name):
            groups.setdefault((state[0], state[2]), {})[state[1]] = tensor
        elif name not in groups["", ""]:
            tensors[name] = tensor
    with contextlib.suppress(CheckpointError):  # names that only look like Megatron's stay as they are
        for (before, after), group in groups.items():
            tensors |= {before + name + after: each for name, each in keys.unstacked(group).items()}
        return replace(checkpoint, tensors=tensors)
    return checkpoint


class _Decoded(NamedTuple):
    """A checkpoint under Hugging Face's names or, if there is an `obstacle` to that, under its own."""

    checkpoint: Checkpoint
    obstacle: str | None = None
    #: For each tensor that was left out as a copy, the name of its original.
    originals: Mapping[object, str] = {}


def _rounding(codes: Checkpoint, other: Checkpoint) -> torch.dtype | None:
    """The type in which a dequantized copy of `codes` would hold its weights, if `other` is one."""
    if not quantized_names(codes) or quantized_names(other):
        return None
    floats = [each for each in weights_of(other).values() if each.dtype.is_floating_point and each.dtype.itemsize > 1]
    return max(floats, key=lambda each: each.numel).dtype if floats else None


def _decoded(a: Checkpoint, b: Checkpoint, config: Config = None) -> tuple[_Decoded, _Decoded]:
    """Both as `convert` would export them. One that records no architecture takes `config`, or else the other's."""

    def is_described(each: Checkpoint) -> bool:
        return bool(record_of(each) or carried_config(each)) or each.dialect is Dialect.TENSORRT_LLM

    def decode(each: Checkpoint, borrowed: Config) -> _Decoded:
        dtype = torch.float32 if each.dialect is Dialect.TENSORRT_LLM else _rounding(each, b if each is a else a)
        try:
            with warnings.catch_warnings(action="ignore", category=CheckpointWarning):  # they are about an output
                decoded = as_hf(
                    each, None if is_described(each) else borrowed, dtype=dtype, ledger=(ledger := Ledger())
                )
                return _Decoded(decoded, None, ledger.originals)
        except CheckpointError as error:
            return _Decoded(without_optimizer(each), str(error))

    if is_described(b) and not is_described(a):
        return _decoded(b, a, config)[::-1]
    first = decode(a, config)
    return first, decode(b, config or (None if first.obstacle else first.checkpoint.config))


def aligned(a: Checkpoint, b: Checkpoint, config: Config = None) -> tuple[Checkpoint, Checkpoint, tuple[str, ...]]:
    """`a` and `b` under the same names and with comparable configs, and notes on what that took."""
    if adapters.is_adapter(a) and adapters.is_adapter(b):
        return _adapters_aligned(a, b, config)
    decoded = _decoded(a, b, config)
    obstacle = decoded[0].obstacle or decoded[1].obstacle
    ours, theirs, notes = _under_same_names(a, b, decoded)
    if obstacle and not ours.tensors.keys() & theirs.tensors.keys():
        notes += (f"No name is in both, and the model tables could not match them: {obstacle}",)

    are_one_kind = a.config and b.config and _kind(a.config) == _kind(b.config)
    if are_one_kind and (obstacle or (a.format == b.format and (ours is a or a.dialect is Dialect.HF))):
        applied = {} if obstacle or ours is a else {"quantization_config": None}  # the values were compared
        configs = [_essential(a.config | applied), _essential(b.config | applied)]
    elif not obstacle:
        configs = [_shared_by_formats(each.checkpoint.config) for each in decoded]
    else:
        configs = [{}, {}]
        notes += ("The configs are of different kinds, and were not compared.",) if a.config and b.config else ()
    return replace(ours, config=configs[0]), replace(theirs, config=configs[1]), notes


def _adapters_aligned(a: Checkpoint, b: Checkpoint, config: Config) -> tuple[Checkpoint, Checkpoint, tuple[str, ...]]:
    notes: tuple[str, ...] = ()
    if not _are_alike(a, b) and not a.tensors.keys() & b.tensors.keys():
        with contextlib.suppress(CheckpointError):
            a, b = (adapters.as_peft(each, Request(config=read_config(config))) for each in (a, b))
            notes = ("Compared under peft's names.",)
    return replace(a, config=adapters.meaning_of(a)), replace(b, config=adapters.meaning_of(b)), notes


def _under_same_names(
    a: Checkpoint, b: Checkpoint, decoded: tuple[_Decoded, _Decoded]
) -> tuple[Checkpoint, Checkpoint, tuple[str, ...]]:
    """The stored names if they match, else names layer by layer if those do, else Hugging Face's if known."""
    if _are_alike(a, b):
        return a, b, ()
    ours, theirs, names = _by_layer(a), _by_layer(b), (weights_of(a).keys(), weights_of(b).keys())
    if not _are_alike(ours, theirs):
        if not any(each.obstacle for each in decoded) or _has_other_names(a) != _has_other_names(b):
            return (
                decoded[0].checkpoint,
                decoded[1].checkpoint,
                () if a.dialect is b.dialect is Dialect.HF else (_AS_HF,),
            )
        if names[0] <= names[1] or names[1] <= names[0]:
            return a, b, ()
    return ours, theirs, (_BY_LAYER,) if (weights_of(ours).keys(), weights_of(theirs).keys()) != names else ()


def _has_other_names(checkpoint: Checkpoint) -> bool:
    """Whether its names are known not to be Hugging Face's."""
    return keys.is_gpt(checkpoint.tensors) or checkpoint.dialect is Dialect.TENSORRT_LLM


def _kind(config: Mapping[str, Any]) -> set[str]:
    return {"model_type", "_target_", "architecture"} & config.keys()


def _essential(config: Mapping[str, Any]) -> dict[str, Any]:
    if family := find_family(config):
        config = with_defaults(config)
        with contextlib.suppress(CheckpointError):  # some settings have several spellings
            config |= hf_config(family, with_one_width(settings_of(config)), {}, Ledger()) | {
                "architectures": config.get("architectures")
            }
        # Whether optional weights exist shows in the tensors.
        config = with_yarn_in_full(config) | {
            each.name: None for each in family.fields if each.setting in family.optional
        }
    return {name: value for name, value in config.items() if not _INCIDENTAL.fullmatch(str(name))}


def _shared_by_formats(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config.json that say what the model computes, and that other formats record as well."""
    config = _essential(config)
    if family := find_family(config):
        names = (each.name for each in family.fields if each.setting not in (None, "init_method_std"))
        return {name: config[name] for name in ("model_type", *names)}
    return config


def _settings(checkpoint: Checkpoint) -> Settings | None:
    """What the checkpoint says that it computes, if that can be put as Megatron's settings."""
    with contextlib.suppress(CheckpointError):
        if keys.is_gpt(checkpoint.tensors):
            return megatron.settings_of(checkpoint, Request())
        return settings_of(checkpoint.config)
    return None


def unlike_settings(a: Checkpoint, b: Checkpoint) -> list[str]:
    """The settings in which two models differ, so that the same weights would compute something else."""
    if adapters.is_adapter(a) and adapters.is_adapter(b):
        ours, theirs = adapters.meaning_of(a), adapters.meaning_of(b)
        names = sorted(ours.keys() | theirs.keys())
    elif "model_type" in a.config and "model_type" in b.config and not (record_of(a) or record_of(b)):
        ours, theirs = _essential(a.config), _essential(b.config)
        harmless = HARMLESS_IN_HF.union(family.harmless if (family := find_family(a.config)) else ())
        names = sorted((ours.keys() | theirs.keys()) - harmless | {"model_type"})
    else:
        ours, theirs = _settings(a) or {}, _settings(b) or {}
        names = (
            [name for name in differences(ours, theirs) if name not in ("vocab_size", "mtp_num_layers")]
            if ours and theirs
            else []
        )
    found = [
        f"{name} is {ours.get(name)!r} and {theirs.get(name)!r}" for name in names if ours.get(name) != theirs.get(name)
    ]
    changes = [set(changes_in(record)) if record else set() for record in map(record_of, (a, b))]
    return [*found, *(f"only one has {each}" for each in sorted(changes[0] ^ changes[1]))]


def weights_like(source: Checkpoint, model: Checkpoint) -> Tensors:
    """The weights of `source` as `model` stores them, with its names and its kind of norm, or else as they are."""
    ours, theirs = _settings(source), _settings(model)
    shift = ours[ZERO_CENTRED] - theirs[ZERO_CENTRED] if ours and theirs else 0
    if _are_alike(source, model) and not shift:
        return weights_of(source)
    layers, wanted = weights_of(_by_layer(source)), weights_of(_by_layer(model))
    if _shapes(layers) != _shapes(wanted):
        exported, exported_model = _decoded(source, model)
        if exported.obstacle or exported_model.obstacle or not _are_alike(exported[0], exported_model[0]):
            return weights_of(source)
        if not keys.is_gpt(wanted):
            return _renamed_back(exported.checkpoint.tensors, exported_model, weights_of(model))
        if not keys.is_gpt(layers):
            layers = hf.decode(exported.checkpoint, Request()).weights
        layers = layers | _padded_like(layers, wanted, exported_model.checkpoint.config["vocab_size"])
    layers = with_gains_shifted(layers, shift, torch.float32)
    return keys.stacked_like(layers, weights_of(model)) if _shapes(layers) == _shapes(wanted) else weights_of(source)


def _renamed_back(ours: Mapping[str, LazyTensor], theirs: _Decoded, stored: Tensors) -> Tensors:
    """`ours` under the names by which `theirs` is `stored`. What an export leaves out is a copy, or else a buffer."""
    names: dict[object, str] = {tensor: name for name, tensor in theirs.checkpoint.tensors.items()}
    if not names.keys() <= set(stored.values()):
        return dict(ours)  # the export took some weights apart, so there is no way back by name
    names |= theirs.originals
    return {name: ours[names[tensor]] if tensor in names else tensor for name, tensor in stored.items()}


def _padded_like(layers: Tensors, wanted: Tensors, size: int) -> Tensors:
    """The embedding and the output layer, with the padding rows of `wanted` in place of their own."""
    padded = {}
    for name in {EMBEDDING, OUTPUT} & layers.keys() & wanted.keys():
        padding = wanted[name].narrow(0, size, wanted[name].shape[0] - size).to(layers[name].dtype)
        padded[name] = concatenate([layers[name].narrow(0, 0, size), padding], 0, name)
    return padded
