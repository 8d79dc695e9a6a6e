"""Megatron Core's dialect: the keys of GPTModel, and the settings that its trainers record."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Arrangement, Checkpoint, Dialect
from shardbook.errors import CheckpointError, some
from shardbook.formats.distributed.folder import EXTRAS, RUN_CONFIG
from shardbook.models import keys, tokenizer, vocabulary
from shardbook.models.bucket_map import with_named_state
from shardbook.models.dialects.hf import has_hf_names
from shardbook.models.families.gemma2 import GEMMA2
from shardbook.models.hf_config import family_of, stated_settings
from shardbook.models.keys import EMBEDDING, OUTPUT, TIED_COPY, Tensors
from shardbook.models.known_settings import KEPT_CONFIG, account_for_config
from shardbook.models.ledger import Ledger
from shardbook.models.model import UNTIED, Model, Request, without_copy
from shardbook.models.optimizer import made_reshardable, without_optimizer
from shardbook.models.parallel import check_sizes
from shardbook.models.record import Framework, Record, read_settings, record_of
from shardbook.models.settings import IN_CODE, TIED, Settings, completed, differences
from shardbook.objects import Objects

NOUN = "a converted model"


def decode(source: Checkpoint, request: Request) -> Model:
    ledger, record, base = request.ledger, record_of(source), request.base_config(source)
    files = tokenizer.files_of(source, request.tokenizer, ledger)
    settings = settings_of(source, request)
    weights, extra_state = _weights(source, ledger)
    fields, tokens = record.fields if record else {}, tokenizer.token_count(files)
    recorded = settings["vocab_size"] if "vocab_size" in read_settings(fields, ledger) else None
    given = stated_settings(base)["vocab_size"] if base else None
    settings["vocab_size"] = vocabulary.true_size(weights, fields, recorded, given, tokens, ledger)
    vocabulary.warn_if_too_small(settings["vocab_size"], tokens)
    if record is None and not any(name.startswith("mtp.") for name in weights):
        settings["mtp_num_layers"] = None  # transformers' configs promise these layers whether or not they exist
    if settings[TIED]:
        weights = without_copy(weights, OUTPUT, EMBEDDING, ledger)
        if OUTPUT in weights:
            settings[TIED] = False
            ledger.note(UNTIED)
    return Model(settings, weights, files, base, record, extra_state)


def settings_of(source: Checkpoint, request: Request) -> Settings:
    """The settings of the checkpoint's own record and, where that is silent, those of a Hugging Face config."""
    ledger, record, base = request.ledger, record_of(source), request.base_config(source)
    if record is None and not base:
        raise CheckpointError(
            f"{source.location} does not say what architecture it has: it has no NeMo config, no Megatron arguments "
            "and no run_config.yaml with a model. Give the model's Hugging Face config.json with --config."
            + "".join(f" {problem}" for problem in source.problems)
        )
    own, given = read_settings(record.fields, ledger) if record else {}, stated_settings(base) if base else {}
    if record and record.framework in (Framework.NEMO, Framework.NEMO_2) and own.get("sliding_window"):
        own["sliding_window"] = _nemo_window(source, record, own["sliding_window"], given.get("sliding_window"), ledger)
    settings = completed(given | own)
    length = settings["max_position_embeddings"]
    is_needed = given.get("sliding_window") or own.get("window_attn_skip_freq")
    if not is_needed and length and (settings["sliding_window"] or 0) >= length:
        settings["sliding_window"] = None  # it never hid a token
    if given:
        told = completed(given)
        if settings["position_embedding_type"] == "rope":
            # Megatron's figure is often just the length that the last job trained at.
            settings["max_position_embeddings"] = max(length or 0, told["max_position_embeddings"] or 0) or None
        if names := differences(settings, told):
            changes = (f"{name} is {settings[name]!r} and not {told[name]!r}" for name in names)
            ledger.note(f"The checkpoint's own record outranks the Hugging Face config: {some(changes, 50)}.")
    return settings


def _nemo_window(source: Checkpoint, record: Record, seen: int, given: int | None, ledger: Ledger) -> int:
    """The window that a NeMo config stands for, where Megatron's attention would see `seen` tokens.

    NeMo's converters copy ``sliding_window`` into ``window_size``, which then sees one token too many. So did
    Shardbook's first release. What we write now states ``sliding_window`` as well.
    """
    config = record.fields
    if record.family is GEMMA2:
        ledger.note(
            "NeMo's Gemma 2 has its window in the second layer of each pair, and the published model in the first. "
            "The output follows the published model. On texts no longer than the window, the two agree."
        )
    if config.get("sliding_window") == seen:
        return seen
    if given in (seen, seen - 1):
        return given
    is_ours = source.by_shardbook and not {"nemo_version", "_target_", KEPT_CONFIG} & config.keys()
    if seen == 1 or is_ours:
        return seen  # the first release copied it from Megatron's arguments
    ledger.note(
        f"window_size [{seen - 1}, 0] was read as sliding_window={seen - 1}, as NeMo's converter means it. "
        f"In training, Megatron lets a token see {seen}. For that window, give a --config with sliding_window={seen}."
    )
    return seen - 1


def _weights(source: Checkpoint, ledger: Ledger) -> tuple[Tensors, dict[str, Any]]:
    """The weights and the ``_extra_state`` entries, in the tables' spelling."""
    tensors = ledger.without(source.tensors, r"\.inv_freq$", "RoPE frequencies, which the model computes")
    stored_as_tensors = {name: tensors.pop(name).read() for name in list(tensors) if "._extra_state" in name}
    extra_state = keys.unstacked_extra_state({**source.objects.entries, **stored_as_tensors})
    grouped = "the extra state of grouped experts, which serves only the rank that saved it"
    extra_state = ledger.without(extra_state, r"\.experts\.linear_fc\d\._extra_state$", grouped)
    weights = keys.unstacked(tensors)
    if weights[EMBEDDING].ndim != 2 or not weights[EMBEDDING].numel:
        raise CheckpointError(f"The embedding should be a matrix, but has the shape {weights[EMBEDDING].shape}.")
    return without_copy(weights, TIED_COPY, EMBEDDING, ledger), extra_state


def needs_model(source: Checkpoint, request: Request) -> bool:
    return has_hf_names(source, request)


def encode(model: Model, source: Checkpoint, request: Request) -> Checkpoint:
    """A distributed checkpoint of a Hugging Face model. Its config.json travels with it, for the way back."""
    account_for_config(model.base, family_of(model.base), request.ledger)
    if in_code := [name for name in IN_CODE if model.settings[name]]:
        request.ledger.note(
            f"Build this model with the class that Megatron-Bridge or NeMo has for {family_of(model.base).name}. "
            f"Megatron's plain GPTModel has no {some(in_code, 8)}, and would compute something else."
        )
    weights = model.weights
    check_sizes(model.settings, weights, request.tp or 1, request.pp or 1)
    if request.tp:
        weights = vocabulary.with_rows(weights, vocabulary.padded_rows(model.settings["vocab_size"], 128 * request.tp))
    result = replace(source, config=dict(model.base), artifacts=model.tokenizer, common={})
    return sharded(result, weights, {}, model.settings)


def sharded(
    checkpoint: Checkpoint,
    weights: Tensors,
    extra_state: Mapping[str, Any],
    fields: Mapping[str, Any],
    prefix: str = "",
) -> Checkpoint:
    """`checkpoint` with the tensors and objects that GPTModel asks a distributed checkpoint for."""
    by_layer = fields.get("moe_layer_freq") not in (None, 1)  # Megatron stacks layers only if this says all are alike
    layout = by_layer, bool(fields.get("parallel_attention"))
    tensors, objects = keys.stacked(weights, *layout), keys.stacked_extra_state(weights, extra_state, *layout)
    return with_entries(checkpoint, tensors, objects, Arrangement.SHARDED, prefix)


def with_entries(
    checkpoint: Checkpoint, tensors: Tensors, objects: Mapping[str, Any], arrangement: Arrangement, prefix: str
) -> Checkpoint:
    return replace(
        checkpoint,
        tensors={prefix + name: tensor for name, tensor in tensors.items()},
        objects=Objects({prefix + name: each for name, each in objects.items()}),
        arrangement=arrangement,
        backend=None,
    )


def is_sharded(checkpoint: Checkpoint) -> bool:
    """Whether it has the keys of a distributed checkpoint, and not those of a state dict."""
    return (
        checkpoint.arrangement is Arrangement.SHARDED
        or keys.is_stacked(checkpoint.tensors)
        or any("/shard_" in name for name in checkpoint.objects)
    )


def carry(source: Checkpoint, request: Request) -> Checkpoint:
    """Keep the names and the training state. Only a GPT's state dict is given the keys of a distributed checkpoint."""
    ledger, record = request.ledger, record_of(source)
    if request.tp or request.pp or request.ep:
        named = with_named_state(source, ledger, request.ep)
        if named is source:
            ledger.note("The parallel sizes changed nothing: the weights are resharded as they are loaded.")
        source = named
    if RUN_CONFIG in source.artifacts:
        ledger.note(
            f"{RUN_CONFIG} is kept under {EXTRAS}/files. For Megatron-Bridge, copy it to the top of the folder."
        )
    source = with_given_files(source, request)
    is_state_dict = source.arrangement in (Arrangement.STATE_DICT, Arrangement.RANK_FILES) and not is_sharded(source)
    if not (is_state_dict and record and keys.is_gpt(source.tensors)):
        return made_reshardable(source, ledger)
    source = without_optimizer(source, ledger, "optimizer state, which was not saved for sharding")
    others = {name: each for name, each in source.objects.entries.items() if "_extra_state" not in name}
    result = sharded(source, *_weights(source, ledger), record.fields)
    return replace(result, objects=Objects(others | result.objects.entries))


def with_given_files(source: Checkpoint, request: Request) -> Checkpoint:
    """The checkpoint with the config and the tokenizer that the user gave."""
    record = record_of(source)
    if request.config:
        with contextlib.suppress(CheckpointError):  # it is only stored, so it need not have a table
            settings_of(source, request)
        is_in_config = record and record.framework is not Framework.MEGATRON_LM
        config = source.config | {KEPT_CONFIG: request.config} if is_in_config else request.config
        source = replace(source, config=config)
    if request.tokenizer is not None or source.dialect is Dialect.LIGHTNING:
        source = _with_tokenizer(source, request)
    return source


def _with_tokenizer(source: Checkpoint, request: Request) -> Checkpoint:
    if "tokenizer" in source.config and "_target_" not in source.config:  # a section of NeMo 1, which names its files
        config, artifacts = tokenizer.packed(source, request.tokenizer, request.ledger)
        return replace(source, config=config, artifacts=artifacts)
    if request.tokenizer is None:
        return source
    return replace(source, artifacts=tokenizer.files_of(source, request.tokenizer, request.ledger))
