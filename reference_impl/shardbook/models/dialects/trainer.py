"""What Megatron-LM's trainer needs around a distributed checkpoint, in order to start from it or to resume it."""

import argparse
import contextlib
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.formats.distributed.folder import RUN_CONFIG, TRAIN_STATE
from shardbook.formats.torchfile.loading import torch_load
from shardbook.formats.yaml_config import yaml_bytes
from shardbook.models import keys, recipes, vocabulary
from shardbook.models.bucket_map import with_named_state
from shardbook.models.dialects import megatron
from shardbook.models.dialects.hf import has_hf_names
from shardbook.models.hf_config import family_of
from shardbook.models.keys import EMBEDDING
from shardbook.models.known_settings import account_for_config, account_for_record, changes_in, unknown_in
from shardbook.models.ledger import Ledger
from shardbook.models.masters import with_masters_checked
from shardbook.models.model import Model, Request
from shardbook.models.optimizer import BUCKETS, made_reshardable, optimizer_format, without_optimizer
from shardbook.models.parallel import check_sizes
from shardbook.models.record import Framework, record_of
from shardbook.models.settings import Settings
from shardbook.objects import Objects
from shardbook.storage.location import MemoryFile
from shardbook.tensors import LazyTensor

NOUN = "a run that starts from weights"
_COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
_FROM_THE_START = (
    "The output holds weights alone, so the trainer starts at iteration 0 with new Adam moments. The learning rate "
    "begins again with its warm-up, and the data at its first sample. No flag is needed for that."
)


def _saved_args(checkpoint: Checkpoint) -> dict[str, Any]:
    args = checkpoint.common.get("args")
    found = getattr(args, "__dict__", args)
    return dict(found) if isinstance(found, dict) else {}


def _has_rng(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("rng_state") for name in checkpoint.objects)


def needs_model(source: Checkpoint, request: Request) -> bool:
    """A distributed checkpoint of Megatron-LM or Bridge has the trainer's keys already, whatever its model is."""
    if not keys.is_gpt(source.tensors):
        return has_hf_names(source, request)
    record = record_of(source)
    is_described = record or request.base_config(source)
    is_own = not is_described or (record and record.framework in (Framework.MEGATRON_LM, Framework.BRIDGE))
    return not (is_own and megatron.is_sharded(source) and EMBEDDING in source.tensors)


def encode(model: Model, source: Checkpoint, request: Request) -> Checkpoint:
    ledger, record, settings = request.ledger, model.record, model.settings
    keeps_args = record is not None and record.framework is Framework.MEGATRON_LM
    if record and not keeps_args:
        account_for_record(record, "the trainer's arguments", ledger)
    elif model.base and not record:
        account_for_config(model.base, family_of(model.base), ledger)
    check_sizes(settings, model.weights, request.tp or 1, request.pp or 1)
    # Padded to 128, the vocabulary splits over any usual number of ranks.
    rows = max(
        model.weights[EMBEDDING].shape[0], vocabulary.padded_rows(settings["vocab_size"], 128 * (request.tp or 1))
    )
    weights = model.weights if keeps_args else vocabulary.with_rows(model.weights, rows)
    common = {"args": source.common["args"]} if keeps_args else {}
    ledger.keep(common)
    result = replace(source, config=dict(model.base), artifacts=model.tokenizer, common=common)
    result = megatron.sharded(result, weights, model.extra_state, settings)
    return _with_recipes(_as_release(result, ledger), settings, ledger, is_all_there_is=not keeps_args)


def carry(source: Checkpoint, request: Request) -> Checkpoint:
    ledger = request.ledger
    if not megatron.is_sharded(source):
        raise CheckpointError(
            f"{source.location} is neither a GPT nor a distributed checkpoint, so Megatron-LM's trainer has no model "
            "for it. For a Hugging Face model, give its config.json with --config. Otherwise convert --to torch_dist."
        )
    result = made_reshardable(megatron.with_given_files(source, request), ledger)
    if (found := optimizer_format(result)) and result.step and "opt_param_scheduler" in result.common:
        if (request.tp or request.pp) and "TP" not in found.can_change and found.name != BUCKETS:
            raise CheckpointError(f"The optimizer state is {found}. For other sizes, leave it out with --no-optimizer.")
        result = with_named_state(with_masters_checked(result), ledger, request.ep)
        if not {"checkpoint_version", "iteration"} <= result.common.keys():
            result = replace(result, common={"checkpoint_version": 3.0, "iteration": result.step} | result.common)
    else:
        result = _as_release(_without_training_state(result, ledger), ledger)
    try:
        settings = described(result, request)
    except CheckpointError as error:
        ledger.note(f"No flags and no {RUN_CONFIG} could be worked out for this model. {error}")
        return result
    check_sizes(settings, (), request.tp or 1, 1)  # a pipeline's stages may be uneven
    return _with_recipes(result, settings, ledger, is_all_there_is=False)


def described(checkpoint: Checkpoint, request: Request) -> Settings:
    """The settings of a Megatron GPT, if they say all that it computes. No tensor is read."""
    if not keys.is_gpt(checkpoint.tensors):
        raise CheckpointError("It is not a GPT.")
    record, settings = record_of(checkpoint), megatron.settings_of(checkpoint, request)
    if record and (changes := changes_in(record)):
        raise CheckpointError(f"It has {some(changes)}.")
    size = settings["vocab_size"] or (record and vocabulary.null_tokens(record.fields))
    return settings | {"vocab_size": size or _embedding(checkpoint).shape[0]}


def _embedding(checkpoint: Checkpoint) -> LazyTensor:
    embedding = next(each for name, each in checkpoint.tensors.items() if keys.respelled(name) == EMBEDDING)
    if embedding.ndim != 2:
        raise CheckpointError(f"The embedding should be a matrix, but has the shape {embedding.shape}.")
    return embedding


def arguments(checkpoint: Checkpoint) -> list[str]:
    """The flags by which Megatron-LM builds the checkpoint's model. There are none if it cannot, or none can tell."""
    with contextlib.suppress(CheckpointError):
        args = recipes.trainer_args(described(checkpoint, Request()), _embedding(checkpoint).shape[0])
        return [] if args.lacks else recipes.flags(args.fields)
    return []


def _without_training_state(source: Checkpoint, ledger: Ledger) -> Checkpoint:
    source = without_optimizer(source, ledger, "optimizer state, which cannot be resumed without its schedule")
    common = {name: each for name, each in source.common.items() if name in ("args", "content_metadata")}
    objects = {name: each for name, each in source.objects.entries.items() if "_extra_state" in name}
    kept = {*common, *objects, "checkpoint_version"}
    state = (name for name in (*source.common, *source.objects) if name not in kept)
    ledger.drop(state, f"training state, which {NOUN} does not hold")
    return replace(source, common=common, objects=Objects(objects))


def _with_args(checkpoint: Checkpoint, args: dict[str, Any]) -> Checkpoint:
    return replace(checkpoint, common=checkpoint.common | {"args": argparse.Namespace(**args)})


def _as_release(checkpoint: Checkpoint, ledger: Ledger) -> Checkpoint:
    """A virtual pipeline needs the version, and ``--use-checkpoint-args`` the iteration."""
    if checkpoint.step:
        ledger.note(_FROM_THE_START)
    common = checkpoint.common | {"checkpoint_version": 3.0, "iteration": 0}
    artifacts = {name: file for name, file in checkpoint.artifacts.items() if name != TRAIN_STATE}
    result = replace(checkpoint, common=common, artifacts=artifacts, step=None)
    # The trainer takes its place in the data from the arguments even in a release.
    args = _saved_args(checkpoint)
    return _with_args(result, args | dict.fromkeys(args.keys() & set(_COUNTERS), 0)) if args else result


def _with_recipes(result: Checkpoint, settings: Settings, ledger: Ledger, is_all_there_is: bool) -> Checkpoint:
    """Add the arguments and the run_config.yaml that are missing, where they can describe the model."""
    embedding, record = _embedding(result), record_of(result)
    args, model = recipes.trainer_args(settings, embedding.shape[0]), recipes.bridge_model(settings, embedding.dtype)
    if args.lacks and model.lacks and is_all_there_is:
        raise CheckpointError(
            f"Neither Megatron-LM's trainer nor Megatron-Bridge can build a model with {some(model.lacks)}. "
            "Convert --to torch_dist for the weights alone."
        )
    if record and (unknown := unknown_in(record)):
        ledger.note(f"These settings were kept, but the flags below leave them out: {some(unknown, 50)}.")
    sizes = {name: (record.fields.get(name) if record else 1) or 1 for name in _SIZES}
    has_rng = _has_rng(result)
    if args.lacks:
        ledger.note(f"Megatron-LM's trainer has no flag for {some(args.lacks)}, so it cannot build this model.")
    elif "args" not in result.common:
        state = torch_load(result.artifacts[TRAIN_STATE]) if TRAIN_STATE in result.artifacts else {}
        counters = {name: int(state[name][()]) for name in _COUNTERS if name in state}
        result = _with_args(result, args.fields | sizes | counters | {"no_save_rng": not has_rng})
    if RUN_CONFIG in result.artifacts:
        return result
    if model.lacks:
        ledger.note(f"Megatron-Bridge cannot build a model with {some(model.lacks)}, so there is no {RUN_CONFIG}.")
        return result
    saves = {"save_optim": result.step is not None, "save_rng": has_rng, "fully_parallel_save": True}
    text = yaml_bytes({"model": model.fields | sizes, "checkpoint": saves})
    return replace(result, artifacts={**result.artifacts, RUN_CONFIG: MemoryFile(RUN_CONFIG, text)})


def advise_on_bare(output: Checkpoint, ledger: Ledger) -> None:
    """Say what the trainer would make of a distributed checkpoint that is in no run folder."""
    if not keys.is_gpt(output.tensors) or EMBEDDING not in output.tensors:
        return
    ledger.note("For the --load of Megatron-LM's trainer, which would ignore this folder, convert --to megatron_lm.")
    if "opt_param_scheduler" in output.common and not optimizer_format(output):
        ledger.note(
            f"With no optimizer state, resuming it as an iteration of a run needs --no-load-optim"
            f"{' --no-load-rng' * (not _has_rng(output))}. That skips the schedule too, so the iteration count goes on "
            "while the learning rate begins again with its warm-up."
        )
