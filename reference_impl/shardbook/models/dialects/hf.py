"""Hugging Face's dialect: the names that transformers loads, and config.json."""

import contextlib
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError
from shardbook.models import hf_names, keys, quantized, tokenizer, torchtitan_names, vocabulary
from shardbook.models.hf_config import (
    choose_family,
    dtype_fields,
    family_of,
    find_family,
    for_both_versions,
    hf_config,
    settings_of,
)
from shardbook.models.known_settings import account_for_record
from shardbook.models.ledger import Ledger
from shardbook.models.model import Model, Request, weights_only, with_gains_shifted
from shardbook.models.settings import ZERO_CENTRED
from shardbook.models.weights import to_hf, to_megatron
from shardbook.objects import Objects

NOUN = "a Hugging Face folder"
_OF_TRANSFORMERS = (Dialect.HF, Dialect.TRANSFORMERS)


def has_hf_names(source: Checkpoint, request: Request) -> bool:
    """Whether to read the names as Hugging Face's. ``--config`` says so, except of a checkpoint for resuming from."""
    is_claimed = source.dialect in _OF_TRANSFORMERS or (request.config and source.dialect is not Dialect.MODULE)
    return bool(is_claimed) and not keys.is_gpt(source.tensors)


def decode(source: Checkpoint, request: Request) -> Model:
    source = _with_config(source, request)
    family = family_of(source.config, source.tensors)
    source = hf_names.by_table(source, family, request.ledger)
    settings, files = settings_of(source.config), tokenizer.files_of(source, None, request.ledger)
    if refusals := list(family.refusals(settings)):
        raise CheckpointError(f"Megatron's GPT would not compute what this {family.name} does: it has {refusals[0]}.")
    for name in source.tensors:
        if original := hf_names.copied_by(family, name):
            raise CheckpointError(f"{name} differs from {original}, and Megatron has one weight for both.")
    weights = to_megatron(family, settings, source.tensors)
    for remark in family.remarks(settings):
        request.ledger.note(remark)
    if request.tokenizer is not None:
        vocabulary.warn_if_too_small(settings["vocab_size"], tokenizer.token_count(files))
    return Model(settings, weights, files, source.config)


def needs_model(source: Checkpoint, request: Request) -> bool:
    return keys.is_gpt(source.tensors)


def encode(model: Model, source: Checkpoint, request: Request) -> Checkpoint:
    ledger, settings = request.ledger, model.settings
    weights = vocabulary.cropped(model.weights, settings["vocab_size"], ledger)
    if settings["max_position_embeddings"] is None:
        raise CheckpointError(
            "The checkpoint does not state max_position_embeddings. Give a config.json with --config."
        )
    if model.record:
        account_for_record(model.record, "a config.json", ledger)
    family = choose_family(settings, model.base, model.record)
    for remark in family.remarks(settings):
        ledger.note(remark)
    if shift := bool(settings[ZERO_CENTRED]) - bool(family.fixed.get(ZERO_CENTRED)):
        weights = with_gains_shifted(weights, shift)
        ledger.note(
            f"Only one side stores each norm's gain minus one, so {shift} was added. "
            "--dtype float32 loses least in that."
        )
    ledger.drop(model.extra_state, "Transformer Engine's extra state, which transformers does not use")
    config = hf_config(family, settings, model.base, ledger)
    dtype = dtype_fields(config, weights[keys.EMBEDDING].dtype)
    config = ledger.update(config, dtype) if model.base else config | dtype
    generated, token_ids = tokenizer.hf_settings(model.tokenizer)
    tensors, files = to_hf(family, settings, weights), model.tokenizer | generated
    config = token_ids | config
    if request.config or config["vocab_size"] != model.base.get("vocab_size"):
        config = tokenizer.with_valid_token_ids(config, files, ledger)
    return _folder(replace(source, tensors=tensors, config=config, artifacts=files), request)


def carry(source: Checkpoint, request: Request) -> Checkpoint:
    """Weights that already are transformers' own, under exactly the names that it expects."""
    ledger = request.ledger
    is_finished = source.dialect is Dialect.HF and not request.config and not hf_names.is_wrapped(source)
    if is_finished and request.tokenizer is None and request.is_written:
        return _for_both_versions(source, ledger)
    source = _with_config(weights_only(source, NOUN, ledger, keep_extra_state=False), request)
    if is_finished:
        family = find_family(source.config)
        return _folder(hf_names.by_table(source, family, ledger) if family else source, request)
    source, beside = hf_names.checked(source, ledger, keep_copies=request.is_written)
    if not request.is_written:  # a comparison must see them
        return _folder(replace(source, tensors={**source.tensors, **beside}), request)
    ledger.drop(beside, "tensors that are no part of the model that the config describes")
    config = (
        tokenizer.with_valid_token_ids(source.config, source.artifacts, ledger) if request.config else source.config
    )
    return _folder(replace(source, config=config), request)


def _for_both_versions(checkpoint: Checkpoint, ledger: Ledger) -> Checkpoint:
    with contextlib.suppress(CheckpointError):  # a config that is only carried need not be understood
        return replace(checkpoint, config=for_both_versions(checkpoint.config, ledger))
    return checkpoint


def _folder(checkpoint: Checkpoint, request: Request) -> Checkpoint:
    if request.is_written:
        tokenizer.warn_if_absent(checkpoint, checkpoint.artifacts)
        checkpoint = _for_both_versions(checkpoint, request.ledger)
    return replace(checkpoint, dialect=Dialect.HF, common={}, objects=Objects())


def _with_config(source: Checkpoint, request: Request) -> Checkpoint:
    """`source` with the config.json and the tokenizer files that it has or is given, and no torchtitan names."""
    ledger, is_folder = request.ledger, source.dialect is Dialect.HF
    config: dict[str, Any] = request.base_config(source) or (source.config if is_folder else {})
    if not config:
        raise CheckpointError(
            f"{source.location} is not a Megatron GPT, and has no Hugging Face config. If its weights have "
            "Hugging Face's names or torchtitan's, give the config.json with --config. "
            "Otherwise convert --to safetensors."
        )
    artifacts = dict(source.artifacts) if source.dialect in _OF_TRANSFORMERS else {}
    if request.tokenizer is not None or not artifacts:
        own = tokenizer.files_of(source, None, Ledger())
        artifacts = {name: file for name, file in artifacts.items() if name not in own}
        artifacts |= tokenizer.files_of(source, request.tokenizer, ledger)
        artifacts |= tokenizer.hf_settings(artifacts)[0]
    if not quantized.quantized_names(source):
        config = {name: value for name, value in config.items() if name != "quantization_config"}
        floats = [each for each in source.tensors.values() if each.dtype.is_floating_point]
        if floats and (request.config or not is_folder):
            config = ledger.update(config, dtype_fields(config, max(floats, key=lambda each: each.numel).dtype))
    return torchtitan_names.as_hf(replace(source, config=config, artifacts=artifacts), ledger)
