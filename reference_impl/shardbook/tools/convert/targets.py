"""What each format needs of a checkpoint: its names, its config and its files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint, Objects
from shardbook.errors import CheckpointError, warn
from shardbook.formats.torchfile.state_dicts import MODULE_VERSIONS
from shardbook.models import megatron
from shardbook.models import tokenizer as tokenizer_files
from shardbook.models.config import find_family
from shardbook.models.layout import check_parallel_sizes, nemo_layout, padded_rows
from shardbook.models.ledger import Ledger
from shardbook.models.model import (
    megatron_weights,
    with_vocabulary,
)
from shardbook.models.optimizer import made_reshardable, without_optimizer
from shardbook.models.settings import nemo_config, stated_by
from shardbook.tensors import LazyTensor
from shardbook.tools.convert.job import KEPT_CONFIG, PRECISIONS, Job


def _has_nemo_config(checkpoint: Checkpoint) -> bool:
    stated = stated_by(checkpoint)
    return stated is not None and stated.dialect == "NeMo"


def _is_sharded(checkpoint: Checkpoint) -> bool:
    return (
        megatron.is_stacked(checkpoint.tensors)
        or any("/shard_" in name for name in checkpoint.objects)
        or checkpoint.details.get("weights") == "sharded"
    )


def _prefixed(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {prefix + name: value for name, value in entries.items()}


def to_hf(job: Job, checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.format == "hf" and not job.config and job.tokenizer is None:
        return checkpoint
    result = job.hf_names(checkpoint)
    tokenizer_files.warn_if_absent(checkpoint, result.artifacts)
    return result


def to_safetensors(job: Job, checkpoint: Checkpoint) -> Checkpoint:
    if job.tokenizer is not None:
        raise CheckpointError("--tokenizer does not apply to --to safetensors, which holds only tensors.")
    rest = [
        *checkpoint.objects,
        *checkpoint.common,
        *["the config"] * bool(checkpoint.config),
    ]
    job.ledger.drop(rest, "all but the tensors, since safetensors holds nothing else")
    return replace(checkpoint, artifacts={})


def to_distributed(job: Job, checkpoint: Checkpoint) -> Checkpoint:
    is_gpt = megatron.is_gpt(checkpoint.tensors)
    if job.is_hf_model(checkpoint):
        model, files = job.model(checkpoint)
        weights = model.weights
        if job.tp or job.pp:
            check_parallel_sizes(model, job.tp or 1, job.pp or 1)
        if job.tp:
            weights = with_vocabulary(weights, padded_rows(model.settings["vocab_size"], 128 * job.tp))
        return _sharded(replace(checkpoint, config=dict(model.base), artifacts=files, common={}), weights, {}, "")
    if job.tp or job.pp:
        job.ledger.note("--tp and --pp changed nothing: a distributed checkpoint is resharded as it is loaded.")
    if job.config:
        kept = checkpoint.config | {KEPT_CONFIG: job.config}
        checkpoint = replace(checkpoint, config=kept if stated_by(replace(checkpoint, common={})) else job.config)
    if job.tokenizer is not None or checkpoint.format == "ckpt":
        checkpoint = _with_tokenizer(job, checkpoint)
    is_state_dict = checkpoint.format in ("nemo", "ckpt", "megatron_lm") and not _is_sharded(checkpoint)
    if is_gpt and is_state_dict and stated_by(checkpoint):
        checkpoint = without_optimizer(checkpoint, job.ledger, "optimizer state, which was not saved for sharding")
        others = {name: each for name, each in checkpoint.objects.entries.items() if "_extra_state" not in name}
        result = _sharded(checkpoint, *megatron_weights(checkpoint, job.ledger), "")
        return replace(result, objects=Objects(others | result.objects.entries))
    return made_reshardable(checkpoint, job.ledger)


def _with_tokenizer(job: Job, checkpoint: Checkpoint) -> Checkpoint:
    if "tokenizer" in checkpoint.config and checkpoint.format != "nemo2":
        config, artifacts = tokenizer_files.packed(checkpoint, job.tokenizer, job.ledger)
        return replace(checkpoint, config=config, artifacts=artifacts)
    if job.tokenizer is None:
        return checkpoint
    return replace(checkpoint, artifacts=tokenizer_files.files_of(checkpoint, job.tokenizer, job.ledger))


def _sharded(
    checkpoint: Checkpoint, weights: Mapping[str, LazyTensor], extra_state: Mapping[str, Any], prefix: str
) -> Checkpoint:
    objects = Objects(_prefixed(megatron.stacked_extra_state(weights, extra_state), prefix))
    tensors = _prefixed(megatron.stacked(weights), prefix)
    return replace(checkpoint, tensors=tensors, objects=objects, details={"weights": "sharded"})


def to_nemo(job: Job, checkpoint: Checkpoint, keep_layout: bool) -> Checkpoint:
    checkpoint = job.weights_only(checkpoint, "a .nemo")
    per_rank, is_gpt = bool(job.tp or job.pp), megatron.is_gpt(checkpoint.tensors)
    if is_gpt and (stated_by(checkpoint) or job.base_config(checkpoint) or checkpoint.format != "nemo"):
        is_legacy = any("language_model." in name for name in checkpoint.tensors) and _has_nemo_config(checkpoint)
        stays_regular = is_legacy or (keep_layout and checkpoint.format == "nemo" and not _is_sharded(checkpoint))
        return _nemo_gpt(job, checkpoint, sharded=not per_rank and not stays_regular)
    if checkpoint.format == "hf" or job.base_config(checkpoint):
        return _nemo_gpt(job, checkpoint, sharded=not per_rank)
    if (job.tp or 1) * (job.pp or 1) > 1:
        raise CheckpointError(f"Only a GPT can be split by --tp and --pp, and {checkpoint.location} is not one.")
    if "target" not in checkpoint.config:
        warn(f"{checkpoint.location} has no NeMo config with a `target`, so NeMo can restore only the weights.")
    config, artifacts = tokenizer_files.packed(checkpoint, job.tokenizer, job.ledger)
    details = checkpoint.details | ({"weights": "sharded"} if _is_sharded(checkpoint) else {})
    common = {name: each for name, each in checkpoint.common.items() if name == MODULE_VERSIONS}
    return replace(checkpoint, config=config, artifacts=artifacts, common=common, details=details)


def _nemo_gpt(job: Job, checkpoint: Checkpoint, sharded: bool) -> Checkpoint:
    """A GPT with NeMo's names and config."""
    is_nemo = _has_nemo_config(checkpoint) and megatron.is_gpt(checkpoint.tensors)
    keeps_names = is_nemo and not sharded and not _is_sharded(checkpoint)
    model, files = (replace(job, ledger=Ledger()) if keeps_names else job).model(checkpoint)
    if is_nemo:
        config, artifacts = tokenizer_files.packed(checkpoint, job.tokenizer, job.ledger)
    else:
        tokenizer_files.warn_if_absent(checkpoint, files)
        precision = PRECISIONS.get(model.weights[megatron.EMBEDDING].dtype, 32)
        config = nemo_config(model.settings) | {"precision": precision}
        config, artifacts = config | {"tokenizer": tokenizer_files.nemo_section(files)}, files
    if model.base:
        config = config | {KEPT_CONFIG: dict(model.base)}
    rows = model.weights[megatron.EMBEDDING].shape[0]
    if job.tp or job.pp or not is_nemo or not (sharded or keeps_names):
        tokens = tokenizer_files.token_count(files)
        rows, changes = nemo_layout(model, config, tokens, job.tp or 1, job.pp or 1, job.ledger)
        config = job.ledger.update(config, changes) if is_nemo else config | changes
    result = replace(checkpoint, config=config, artifacts=artifacts, common={})
    if keeps_names:
        return replace(result, tensors=with_vocabulary(checkpoint.tensors, rows))
    weights = with_vocabulary(model.weights, rows)
    result = replace(result, config=job.ledger.update(config, {"mcore_gpt": True}))
    if sharded:
        return _sharded(result, weights, model.extra_state, "model.")
    tensors, objects = (
        _prefixed(megatron.state_dict_keys(weights), "model."),
        _prefixed(model.extra_state, "model."),
    )
    return replace(result, tensors=tensors, objects=Objects(objects), details={"weights": "regular"})


def to_ckpt(job: Job, checkpoint: Checkpoint) -> Checkpoint:
    if job.tokenizer is not None:
        raise CheckpointError("--tokenizer does not apply to --to ckpt, which holds no files. Use --to nemo.")
    is_hf = job.is_hf_model(checkpoint) and find_family(job.base_config(checkpoint))
    is_sharded_gpt = megatron.is_gpt(checkpoint.tensors) and _is_sharded(checkpoint)
    if is_hf or is_sharded_gpt:
        checkpoint = _nemo_gpt(job, job.weights_only(checkpoint, "this .ckpt"), sharded=False)
    job.ledger.drop(checkpoint.artifacts, "files, which a .ckpt does not hold")
    return replace(checkpoint, config=_unpacked(checkpoint.config), artifacts={})


def _unpacked(value: Any) -> Any:
    """A config with no reference to a packed file."""
    if isinstance(value, dict):
        return {name: _unpacked(each) for name, each in value.items()}
    return None if isinstance(value, str) and value.startswith("nemo:") else value
