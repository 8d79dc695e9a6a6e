"""From any checkpoint to the one that a format's writer needs. Nothing here reads more than it must compare."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint, Objects
from shardbook.errors import CheckpointError, warn
from shardbook.formats import qnemo
from shardbook.geometry import Box
from shardbook.models import megatron, quantized
from shardbook.models.config import dtype_fields, find_family, with_defaults
from shardbook.models.layout import check_parallel_sizes, nemo_layout, padded_rows
from shardbook.models.ledger import Ledger
from shardbook.models.model import (
    Model,
    check_against_table,
    export,
    from_hf,
    from_megatron,
    megatron_weights,
    tidy_hf,
    with_vocabulary,
)
from shardbook.models.optimizer import is_optimizer_state, made_reshardable, without_optimizer
from shardbook.models.settings import nemo_config, stated_by
from shardbook.storage.location import PathLike, locate
from shardbook.tensors import Computed, LazyTensor, dtype_name
from shardbook.tools import tokenizer_files

TARGETS = ("torch_dist", "zarr", "nemo", "ckpt", "hf", "safetensors")
Config = PathLike | Mapping[str, Any] | None
#: Where a NeMo config keeps the config.json that it was made from, so that the way back loses nothing.
_KEPT_CONFIG = "hf_config"
_PRECISIONS = {torch.float16: 16, torch.bfloat16: "bf16"}


def as_hf(
    checkpoint: Checkpoint, config: Config = None, tokenizer: PathLike | None = None, dtype: torch.dtype | None = None
) -> Checkpoint:
    """Any model, lazily, under Hugging Face's names, with a config.json and the tokenizer's files."""
    job = _Job(Ledger(), read_config(config), tokenizer, dtype)
    model = job.hf_names(job.cast(job.real_values(checkpoint)))
    return replace(model, config=with_defaults(model.config))


def for_format(
    checkpoint: Checkpoint,
    to: str,
    *,
    tp: int | None = None,
    pp: int | None = None,
    config: Config = None,
    tokenizer: PathLike | None = None,
    dtype: torch.dtype | None = None,
    ledger: Ledger | None = None,
    keep_layout: bool = True,
) -> Checkpoint:
    """The checkpoint to hand to the writer of `to`. What is not simply copied is entered in `ledger`.

    With `keep_layout`, a .nemo that stays a .nemo keeps regular weights if it has them.
    """
    if to not in TARGETS:
        raise CheckpointError(f"Cannot convert to {to!r}. Choose from {', '.join(TARGETS)}.")
    for flag, size in (("--tp", tp), ("--pp", pp)):
        if size is not None and (type(size) is not int or not 0 < size <= 1 << 16):
            raise CheckpointError(f"{flag} must be a whole number from 1 to 65,536, not {size!r}.")
        if size is not None and to not in ("nemo", "torch_dist", "zarr"):
            raise CheckpointError(f"{flag} does not apply to --to {to}, which stores whole tensors.")
    job = _Job(ledger or Ledger(), read_config(config), tokenizer, dtype, tp, pp)
    keeps_codes = to == "safetensors" or (to == "hf" and checkpoint.format != "qnemo")
    if dtype or (not keeps_codes and (checkpoint.format == "qnemo" or job.is_hf_model(checkpoint))):
        checkpoint = job.cast(job.real_values(checkpoint))
    if checkpoint.details.get("weights") == "per-rank" and "optimizer" in checkpoint.details:
        job.ledger.drop(["optimizer"], "optimizer state in per-rank files, which does not name its weights")
    if to == "nemo":
        return job.to_nemo(checkpoint, keep_layout)
    writers = {"hf": job.to_hf, "ckpt": job.to_ckpt, "safetensors": job.to_safetensors}
    return writers.get(to, job.to_distributed)(checkpoint)


def read_config(config: Config) -> dict[str, Any]:
    """The Hugging Face config that ``--config`` names, or an empty dict."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    location = locate(config)
    location = location / "config.json" if location.is_dir() else location
    if not location.is_file():
        raise CheckpointError(f"The config {location} does not exist. Give a Hugging Face config.json.")
    content = location.file().read_json()
    if not isinstance(content.get("model_type"), str):
        raise CheckpointError(f"{location} has no model_type, so it is not a Hugging Face config.json.")
    return content


def _has_nemo_config(checkpoint: Checkpoint) -> bool:
    stated = stated_by(checkpoint)
    return stated is not None and stated.dialect == "NeMo"


def _is_sharded(checkpoint: Checkpoint) -> bool:
    return checkpoint.details.get("weights") == "sharded" or megatron.is_stacked(checkpoint.tensors)


def _prefixed(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {prefix + name: value for name, value in entries.items()}


def _narrowed(name: str, tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """`tensor.to(dtype)`, refusing a value that would overflow."""
    if torch.finfo(dtype).max > torch.finfo(tensor.dtype).max / 2:
        return tensor.to(dtype)

    def compute(box: Box) -> torch.Tensor:
        values = tensor.read_box(box)
        result = values.to(dtype)
        if not torch.stack(result.aminmax()).isfinite().all() and (result.isinf() & values.isfinite()).any():
            raise CheckpointError(f"{name} has values too large for {dtype_name(dtype)}. Choose a wider --dtype.")
        return result

    return Computed(tensor.shape, dtype, compute, [tensor])


@dataclass(frozen=True)
class _Job:
    """The options of one conversion, and its steps."""

    ledger: Ledger
    config: dict[str, Any] = field(default_factory=dict)
    tokenizer: PathLike | None = None
    dtype: torch.dtype | None = None
    tp: int | None = None
    pp: int | None = None

    def base_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The Hugging Face config that was given, or else that travels with the checkpoint."""
        candidates = (self.config, checkpoint.config.get(_KEPT_CONFIG), checkpoint.config)
        return next((each for each in candidates if isinstance(each, dict) and "model_type" in each), {})

    def is_hf_model(self, checkpoint: Checkpoint) -> bool:
        """Whether the weights have Hugging Face's names, and are to be given Megatron's."""
        if megatron.is_gpt(checkpoint.tensors):
            return False
        return checkpoint.format == "hf" or bool(self.config and checkpoint.format != "zero")

    def real_values(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.format == "qnemo":
            self.ledger.drop((name for name in checkpoint.tensors if "scaling_factor" in name), quantized.APPLIED)
            return qnemo.dequantized(checkpoint, self.dtype)
        if self.config and quantized.quantized_names(checkpoint):
            checkpoint = replace(checkpoint, config=checkpoint.config | self.config)
        return quantized.dequantized(checkpoint, self.dtype, self.ledger)

    def cast(self, checkpoint: Checkpoint) -> Checkpoint:
        """Cast the weights. Optimizer state keeps its precision, and tied weights stay one tensor."""
        if self.dtype is None:
            return checkpoint
        tensors, done = dict(checkpoint.tensors), dict[int, LazyTensor]()
        for name, tensor in checkpoint.tensors.items():
            if not tensor.dtype.is_floating_point or is_optimizer_state(name):
                continue
            if tensor.dtype.itemsize == 1:
                self.ledger.note("FP8 tensors were not cast, since there are no scales to give them their values.")
            else:
                tensors[name] = done.setdefault(id(tensor), _narrowed(name, tensor, self.dtype))
        config = checkpoint.config
        if "model_type" in config:
            config = self.ledger.update(config, dtype_fields(config, self.dtype))
        elif "precision" in config:
            config = self.ledger.update(config, {"precision": _PRECISIONS.get(self.dtype, 32)})
        return replace(checkpoint, tensors=tensors, config=config)

    def weights_only(self, checkpoint: Checkpoint, target: str, keep_extra_state: bool = True) -> Checkpoint:
        checkpoint = without_optimizer(checkpoint, self.ledger, f"optimizer state, which {target} does not hold")
        entries = checkpoint.objects.entries
        kept = {name: each for name, each in entries.items() if keep_extra_state and "_extra_state" in name}
        state = [*(name for name in entries if name not in kept), *checkpoint.common]
        self.ledger.drop(state, f"training state, which {target} does not hold")
        return replace(checkpoint, objects=Objects(kept))

    def model(self, checkpoint: Checkpoint) -> tuple[Model, tokenizer_files.Files]:
        """The GPT in a checkpoint that has no optimizer, and its tokenizer."""
        if megatron.is_gpt(checkpoint.tensors):
            files = tokenizer_files.files_of(checkpoint, self.tokenizer, self.ledger)
            tokens = tokenizer_files.token_count(files)
            model = from_megatron(checkpoint, self.base_config(checkpoint), tokens, self.ledger)
        else:
            checkpoint = self.hf_names(checkpoint)
            model, files = from_hf(checkpoint), tokenizer_files.files_of(checkpoint, None, self.ledger)
            tokens = self.tokenizer and tokenizer_files.token_count(files)  # type: ignore[assignment]
        if tokens and tokens > model.settings["vocab_size"]:
            warn(f"The tokenizer has {tokens:,} tokens, but the model only {model.settings['vocab_size']:,}.")
        return model, files

    def hf_names(self, checkpoint: Checkpoint) -> Checkpoint:
        is_gpt = megatron.is_gpt(checkpoint.tensors)
        checkpoint = self.weights_only(checkpoint, "a Hugging Face folder", keep_extra_state=is_gpt)
        if is_gpt:
            model, files = self.model(checkpoint)
            tensors, config = export(model, self.ledger)
            generated, ids = tokenizer_files.hf_settings(files)
            result = replace(checkpoint, tensors=tensors, config=ids | config, artifacts=files | generated)
        else:
            result = self._already_hf(checkpoint)
        return replace(result, format="hf", common={}, objects=Objects(), details={})

    def _already_hf(self, checkpoint: Checkpoint) -> Checkpoint:
        config = self.base_config(checkpoint) or (checkpoint.config if checkpoint.format == "hf" else {})
        if not config:
            raise CheckpointError(
                f"{checkpoint.location} is not a Megatron GPT, and has no Hugging Face config. If its weights have "
                "Hugging Face's names, give the config.json with --config. Otherwise convert --to safetensors."
            )
        artifacts = dict(checkpoint.artifacts) if checkpoint.format == "hf" else {}
        if self.tokenizer is not None or not artifacts:
            own = tokenizer_files.files_of(checkpoint, None, Ledger())
            artifacts = {name: file for name, file in artifacts.items() if name not in own}
            artifacts |= tokenizer_files.files_of(checkpoint, self.tokenizer, self.ledger)
            artifacts |= tokenizer_files.hf_settings(artifacts)[0]
        is_quantized = bool(quantized.quantized_names(checkpoint))
        if not is_quantized:
            config = {name: value for name, value in config.items() if name != "quantization_config"}
            floats = [each for each in checkpoint.tensors.values() if each.dtype.is_floating_point]
            if floats and (self.config or checkpoint.format != "hf"):
                config = self.ledger.update(config, dtype_fields(config, max(floats, key=lambda t: t.numel).dtype))
        result = replace(checkpoint, config=config, artifacts=artifacts)
        if find_family(config):
            result = tidy_hf(result, bool(with_defaults(config).get("tie_word_embeddings")), self.ledger)
        if (self.config or checkpoint.format != "hf") and not is_quantized:
            check_against_table(result, self.ledger)
        return result

    def to_hf(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.format == "hf" and not self.config and self.tokenizer is None:
            return checkpoint
        result = self.hf_names(checkpoint)
        tokenizer_files.warn_if_absent(checkpoint, result.artifacts)
        return result

    def to_safetensors(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.tokenizer is not None:
            raise CheckpointError("--tokenizer does not apply to --to safetensors, which holds only tensors.")
        rest = [
            *checkpoint.objects,
            *checkpoint.common,
            *checkpoint.artifacts,
            *["the config"] * bool(checkpoint.config),
        ]
        self.ledger.drop(rest, "not tensors, which are all that safetensors holds")
        return checkpoint

    def to_distributed(self, checkpoint: Checkpoint) -> Checkpoint:
        is_gpt = megatron.is_gpt(checkpoint.tensors)
        if self.is_hf_model(checkpoint):
            model, files = self.model(checkpoint)
            weights = model.weights
            if self.tp or self.pp:
                check_parallel_sizes(model, self.tp or 1, self.pp or 1)
            if self.tp:
                weights = with_vocabulary(weights, padded_rows(model.settings["vocab_size"], 128 * self.tp))
            return self._sharded(
                replace(checkpoint, config=dict(model.base), artifacts=files, common={}), weights, {}, ""
            )
        if self.tp or self.pp:
            self.ledger.note("--tp and --pp changed nothing: a distributed checkpoint is resharded as it is loaded.")
        if self.config:
            kept = checkpoint.config | {_KEPT_CONFIG: self.config}
            checkpoint = replace(checkpoint, config=kept if stated_by(replace(checkpoint, common={})) else self.config)
        if self.tokenizer is not None or checkpoint.format == "ckpt":
            checkpoint = self._with_tokenizer(checkpoint)
        if is_gpt and checkpoint.format in ("nemo", "ckpt", "megatron_lm") and not _is_sharded(checkpoint):
            checkpoint = without_optimizer(checkpoint, self.ledger, "optimizer state, which was not saved for sharding")
            others = {name: each for name, each in checkpoint.objects.entries.items() if "_extra_state" not in name}
            result = self._sharded(checkpoint, *megatron_weights(checkpoint, self.ledger), "")
            return replace(result, objects=Objects(others | result.objects.entries))
        return made_reshardable(checkpoint, self.ledger)

    def _with_tokenizer(self, checkpoint: Checkpoint) -> Checkpoint:
        if "tokenizer" in checkpoint.config and checkpoint.format != "nemo2":
            config, artifacts = tokenizer_files.packed(checkpoint, self.tokenizer, self.ledger)
            return replace(checkpoint, config=config, artifacts=artifacts)
        if self.tokenizer is None:
            return checkpoint
        return replace(checkpoint, artifacts=tokenizer_files.files_of(checkpoint, self.tokenizer, self.ledger))

    def _sharded(
        self, checkpoint: Checkpoint, weights: Mapping[str, LazyTensor], extra_state: Mapping[str, Any], prefix: str
    ) -> Checkpoint:
        objects = Objects(_prefixed(megatron.stacked_extra_state(weights, extra_state), prefix))
        tensors = _prefixed(megatron.stacked(weights), prefix)
        return replace(checkpoint, tensors=tensors, objects=objects, details={"weights": "sharded"})

    def to_nemo(self, checkpoint: Checkpoint, keep_layout: bool) -> Checkpoint:
        checkpoint = self.weights_only(checkpoint, "a .nemo")
        per_rank, is_gpt = bool(self.tp or self.pp), megatron.is_gpt(checkpoint.tensors)
        if is_gpt and (stated_by(checkpoint) or self.base_config(checkpoint) or checkpoint.format != "nemo"):
            is_legacy = any("language_model." in name for name in checkpoint.tensors) and _has_nemo_config(checkpoint)
            stays_regular = is_legacy or (keep_layout and checkpoint.format == "nemo" and not _is_sharded(checkpoint))
            return self._nemo_gpt(checkpoint, sharded=not per_rank and not stays_regular)
        if checkpoint.format == "hf" or self.base_config(checkpoint):
            return self._nemo_gpt(checkpoint, sharded=not per_rank)
        if (self.tp or 1) * (self.pp or 1) > 1:
            raise CheckpointError(f"Only a GPT can be split by --tp and --pp, and {checkpoint.location} is not one.")
        if "target" not in checkpoint.config:
            warn(f"{checkpoint.location} has no NeMo config with a `target`, so NeMo can restore only the weights.")
        config, artifacts = tokenizer_files.packed(checkpoint, self.tokenizer, self.ledger)
        details = checkpoint.details if checkpoint.format == "nemo" or _is_sharded(checkpoint) else {}
        return replace(checkpoint, config=config, artifacts=artifacts, common={}, details=details)

    def _nemo_gpt(self, checkpoint: Checkpoint, sharded: bool) -> Checkpoint:
        """A GPT with NeMo's names and config."""
        is_nemo = _has_nemo_config(checkpoint) and megatron.is_gpt(checkpoint.tensors)
        keeps_names = is_nemo and not sharded and not _is_sharded(checkpoint)
        model, files = (replace(self, ledger=Ledger()) if keeps_names else self).model(checkpoint)
        if is_nemo:
            config, artifacts = tokenizer_files.packed(checkpoint, self.tokenizer, self.ledger)
        else:
            tokenizer_files.warn_if_absent(checkpoint, files)
            precision = _PRECISIONS.get(model.weights[megatron.EMBEDDING].dtype, 32)
            config = nemo_config(model.settings) | {"precision": precision}
            config, artifacts = config | {"tokenizer": tokenizer_files.nemo_section(files)}, files
        if model.base:
            config = config | {_KEPT_CONFIG: dict(model.base)}
        rows = model.weights[megatron.EMBEDDING].shape[0]
        if self.tp or self.pp or not is_nemo or not (sharded or keeps_names):
            tokens = tokenizer_files.token_count(files)
            rows, changes = nemo_layout(model, config, tokens, self.tp or 1, self.pp or 1, self.ledger)
            config = self.ledger.update(config, changes) if is_nemo else config | changes
        result = replace(checkpoint, config=config, artifacts=artifacts, common={})
        if keeps_names:
            return replace(result, tensors=with_vocabulary(checkpoint.tensors, rows))
        weights = with_vocabulary(model.weights, rows)
        result = replace(result, config=self.ledger.update(config, {"mcore_gpt": True}))
        if sharded:
            return self._sharded(result, weights, model.extra_state, "model.")
        tensors, objects = (
            _prefixed(megatron.state_dict_keys(weights), "model."),
            _prefixed(model.extra_state, "model."),
        )
        return replace(result, tensors=tensors, objects=Objects(objects), details={"weights": "regular"})

    def to_ckpt(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.tokenizer is not None:
            raise CheckpointError("--tokenizer does not apply to --to ckpt, which holds no files. Use --to nemo.")
        is_hf = self.is_hf_model(checkpoint) and find_family(self.base_config(checkpoint))
        is_sharded_gpt = megatron.is_gpt(checkpoint.tensors) and _is_sharded(checkpoint)
        if is_hf or (is_sharded_gpt and checkpoint.format != "ckpt"):
            checkpoint = self._nemo_gpt(self.weights_only(checkpoint, "this .ckpt"), sharded=False)
        self.ledger.drop(checkpoint.artifacts, "files, which a .ckpt does not hold")
        return replace(checkpoint, config=_unpacked(checkpoint.config), artifacts={})


def _unpacked(value: Any) -> Any:
    """A config with no reference to a packed file."""
    if isinstance(value, dict):
        return {name: _unpacked(each) for name, each in value.items()}
    return None if isinstance(value, str) and value.startswith("nemo:") else value
