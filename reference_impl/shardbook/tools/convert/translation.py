"""From any checkpoint to the one that a format's writer needs. Nothing here reads more than it must compare."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.models.config import with_defaults
from shardbook.models.ledger import Ledger
from shardbook.storage.location import PathLike, locate
from shardbook.tools.convert.job import Job
from shardbook.tools.convert.targets import to_ckpt, to_distributed, to_hf, to_nemo, to_safetensors

TARGETS = ("torch_dist", "zarr", "nemo", "ckpt", "hf", "safetensors")
Config = PathLike | Mapping[str, Any] | None


def as_hf(
    checkpoint: Checkpoint, config: Config = None, tokenizer: PathLike | None = None, dtype: torch.dtype | None = None
) -> Checkpoint:
    """Any model, lazily, under Hugging Face's names, with a config.json and the tokenizer's files."""
    job = Job(Ledger(), read_config(config), tokenizer, dtype)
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
    job = Job(ledger or Ledger(), read_config(config), tokenizer, dtype, tp, pp)
    keeps_codes = to == "safetensors" or (to == "hf" and checkpoint.format != "qnemo")
    if dtype or (not keeps_codes and (checkpoint.format == "qnemo" or job.is_hf_model(checkpoint))):
        checkpoint = job.cast(job.real_values(checkpoint))
    if checkpoint.details.get("weights") == "per-rank" and "optimizer" in checkpoint.details:
        job.ledger.drop(["optimizer"], "optimizer state in per-rank files, which does not name its weights")
    if to == "nemo":
        return to_nemo(job, checkpoint, keep_layout)
    return {"hf": to_hf, "ckpt": to_ckpt, "safetensors": to_safetensors}.get(to, to_distributed)(job, checkpoint)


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
