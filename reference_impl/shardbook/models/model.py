"""A GPT, whichever format it came from: its settings, and its weights in the tables' spelling."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.models import megatron
from shardbook.models.config import choose_family, dtype_fields, family_of, find_family, hf_config, settings_of
from shardbook.models.ledger import Ledger
from shardbook.models.megatron import EMBEDDING, OUTPUT, TIED_COPY
from shardbook.models.settings import Settings, completed, read_settings, stated_by
from shardbook.models.weights import TIED, Tensors, has_own_head, tidied, to_hf, to_megatron, without
from shardbook.tensors import Computed, LazyTensor, resized

_VOCABULARY_WEIGHTS = (EMBEDDING, OUTPUT, TIED_COPY)


@dataclass(frozen=True)
class Model:
    settings: Settings
    #: The embedding and the output layer still have their padding: ``settings["vocab_size"]`` rows are real.
    weights: Tensors
    #: Transformer Engine's ``_extra_state`` entries, unread.
    extra_state: dict[str, Any] = field(default_factory=dict)
    #: The Hugging Face config that it came from or was given, or an empty dict.
    base: Mapping[str, Any] = field(default_factory=dict)


def with_vocabulary(tensors: Mapping[str, LazyTensor], rows: int) -> Tensors:
    """Megatron weights, in any spelling, with the embedding and the output layer cropped or padded to `rows`."""
    changed = {id(each): resized(each, 0, rows) for name, each in tensors.items() if _is_vocabulary(name)}
    return {name: changed.get(id(tensor), tensor) for name, tensor in tensors.items()}


def _is_vocabulary(name: str) -> bool:
    return megatron.respelled(name) in _VOCABULARY_WEIGHTS


def megatron_weights(checkpoint: Checkpoint, ledger: Ledger) -> tuple[Tensors, dict[str, Any]]:
    """The weights and the ``_extra_state`` entries of a Megatron GPT with no optimizer, in the tables' spelling."""
    tensors = without(checkpoint.tensors, r"\.inv_freq$", "RoPE frequencies, which the model computes", ledger)
    stored_as_tensors = {name: tensors.pop(name).read() for name in list(tensors) if name.endswith("._extra_state")}
    extra_state = megatron.unstacked_extra_state({**checkpoint.objects.entries, **stored_as_tensors})
    weights = megatron.unstacked(tensors)
    if weights[EMBEDDING].ndim != 2 or not weights[EMBEDDING].numel:
        raise CheckpointError(f"The embedding should be a matrix, but has the shape {weights[EMBEDDING].shape}.")
    if TIED_COPY in weights and megatron.same_values(weights[TIED_COPY], weights[EMBEDDING]):
        weights = without(weights, f"^{TIED_COPY}$", "a copy of the tied embedding", ledger)
    return weights, extra_state


def from_megatron(checkpoint: Checkpoint, base: Mapping[str, Any], tokens: int | None, ledger: Ledger) -> Model:
    """A Megatron GPT. What the checkpoint says about itself outranks `base`. `tokens` is the tokenizer's size."""
    stated = stated_by(checkpoint)
    if stated is None and not base:
        raise CheckpointError(
            f"{checkpoint.location} does not say what architecture it has: there is no NeMo config and there are "
            "no Megatron arguments. Give the model's Hugging Face config.json with --config."
        )
    fields = stated.fields if stated else {}
    own, given = read_settings(fields), settings_of(base) if base else {}
    settings = completed(given | own)
    if (own.get("sliding_window") and not given.get("sliding_window")) and (
        settings["sliding_window"] >= (settings["max_position_embeddings"] or float("inf"))
    ):
        settings["sliding_window"] = None  # it never hid a token
    if given and settings["position_embedding_type"] == "rope":
        # Megatron's figure is often just the length that the last job trained at.
        settings["max_position_embeddings"] = max(settings["max_position_embeddings"], given["max_position_embeddings"])

    weights, extra_state = megatron_weights(checkpoint, ledger)
    rows = weights[EMBEDDING].shape[0]
    settings["vocab_size"] = _vocabulary_size(rows, fields, [given.get("vocab_size"), settings["vocab_size"]], tokens)
    if settings[TIED] and OUTPUT in weights:
        if megatron.same_values(weights[OUTPUT], weights[EMBEDDING]):
            weights = without(weights, f"^{OUTPUT}$", "a copy of the tied embedding", ledger)
        else:
            settings[TIED] = False
            ledger.note("The config ties the output layer to the embedding, but they differ, so both were kept.")
    return Model(settings, weights, extra_state, base)


def _vocabulary_size(rows: int, fields: Mapping[str, Any], stated: list[int | None], tokens: int | None) -> int:
    """How many of the embedding's rows are not padding. In doubt, all: a spare row does less harm than a lost one."""
    if sizes := [size for size in stated if size]:
        if max(sizes) > rows:
            raise CheckpointError(f"The config has {max(sizes):,} tokens, but the embedding has only {rows:,} rows.")
        return max(*sizes, min(tokens or 0, rows))
    multiple, tp = fields.get("make_vocab_size_divisible_by", 128), fields.get("tensor_model_parallel_size", 1)
    if tokens and not fields.get("override_vocab_size") and type(multiple) is type(tp) is int:
        return tokens if 0 <= rows - tokens < multiple * tp else rows
    return rows


def cropped(model: Model, ledger: Ledger) -> Tensors:
    """The weights without their vocabulary padding."""
    size, rows = model.settings["vocab_size"], model.weights[EMBEDDING].shape[0]
    for name in filter(_is_vocabulary, model.weights):
        if model.weights[name].shape != model.weights[EMBEDDING].shape:
            raise CheckpointError(f"{name} has the shape {model.weights[name].shape}, unlike the embedding.")
        if size < rows:
            ledger.drop([f"{name}[{size}:{rows}]"], "vocabulary padding")
    return with_vocabulary(model.weights, size)


def export(model: Model, ledger: Ledger) -> tuple[Tensors, dict[str, Any]]:
    """The model's Hugging Face weights and config."""
    settings, weights = model.settings, cropped(model, ledger)
    if settings["max_position_embeddings"] is None:
        raise CheckpointError(
            "The checkpoint does not state max_position_embeddings. Give a config.json with --config."
        )
    family = choose_family(settings, find_family(model.base))
    if settings.get("layernorm_zero_centered_gamma"):
        gains = [name for name in weights if name.endswith(("layer_norm_weight", "layernorm.weight"))]
        weights |= {name: _plus_one(weights[name]) for name in gains}
        ledger.note("The norms stored their gain minus one, so one was added. --dtype float32 loses least in that.")
    ledger.drop(model.extra_state, "Transformer Engine's extra state, which transformers does not use")
    config = hf_config(family, settings, model.base, ledger)
    dtype = dtype_fields(config, weights[EMBEDDING].dtype)
    config = ledger.update(config, dtype) if model.base else config | dtype
    return to_hf(family, settings, weights), config


def _plus_one(tensor: LazyTensor) -> LazyTensor:
    return Computed(tensor.shape, tensor.dtype, lambda box: tensor.read_box(box) + 1, [tensor])


def tidy_hf(checkpoint: Checkpoint, tied: bool, ledger: Ledger) -> Checkpoint:
    """A checkpoint with Hugging Face names and a config of a known family, as `weights.tidied` spells it."""
    family = family_of(checkpoint.config)
    tensors, config = tidied(family, checkpoint.tensors, tied, ledger), checkpoint.config
    if tied and has_own_head(family, tensors):
        config = ledger.update(config, {"tie_word_embeddings": False})
        ledger.note("The config ties the output layer to the embedding, but they differ, so both were kept.")
    return replace(checkpoint, tensors=tensors, config=config)


def from_hf(checkpoint: Checkpoint) -> Model:
    """A Hugging Face model that has been through `tidy_hf`."""
    settings = settings_of(checkpoint.config)
    return Model(
        settings, to_megatron(family_of(checkpoint.config), settings, checkpoint.tensors), base=checkpoint.config
    )


def check_against_table(checkpoint: Checkpoint, ledger: Ledger) -> None:
    """Refuse Hugging Face weights that do not fit their config, where a table can tell."""
    family, settings = find_family(checkpoint.config), None
    if family and checkpoint.config.get("architectures") in (None, [family.architecture]):
        with contextlib.suppress(CheckpointError):  # a setting that Megatron lacks is no obstacle here
            settings = settings_of(checkpoint.config)
    if family and settings:
        to_megatron(family, settings, checkpoint.tensors)
    else:
        ledger.note("No table describes this model, so its names were kept and not checked against its config.")
