"""What ``--config`` names, and how it takes the place of a source's own."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.models import quantized
from shardbook.models.hf_config import with_defaults
from shardbook.models.known_settings import HARMLESS_IN_HF
from shardbook.models.model import Request, carried_config
from shardbook.storage.location import PathLike, locate

Config = PathLike | Checkpoint | Mapping[str, Any] | None


def read_config(config: Config) -> dict[str, Any]:
    """The Hugging Face config that ``--config`` names, or an empty dict."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if isinstance(config, Checkpoint):
        if not carried_config(config):
            raise CheckpointError(f"{config.location} has no Hugging Face config to give as --config.")
        return carried_config(config)
    location = locate(config)
    location = location / "config.json" if location.is_dir() else location
    if not location.is_file():
        raise CheckpointError(f"The config {location} does not exist. Give a Hugging Face config.json.")
    content = location.file().read_json()
    if not isinstance(content.get("model_type"), str):
        raise CheckpointError(f"{location} has no model_type, so it is not a Hugging Face config.json.")
    return content


def account_for_config(source: Checkpoint, request: Request) -> None:
    """``--config`` takes the place of a config.json that the source has, so report each field in which they differ."""
    if request.config and (own := carried_config(source)):
        old, new = own, request.config
        with contextlib.suppress(CheckpointError):
            old, new = with_defaults(own), with_defaults(request.config)
        names = [name for name in old | new if name not in HARMLESS_IN_HF - {"model_type"}]
        request.ledger.update(old, {name: new.get(name) for name in names})


def with_scheme(source: Checkpoint, request: Request) -> Request:
    """For codes that are kept: a given config has to say what they mean, or they would be loaded as weights."""
    if (
        not request.config
        or quantized.stated_scheme(request.config)
        or not (names := quantized.quantized_names(source))
    ):
        return request
    if scheme := quantized.stated_scheme(source.config):
        return replace(request, config={**request.config, "quantization_config": scheme})
    if quantized.SCHEME_FILE not in source.artifacts:
        raise CheckpointError(
            f"{some(names, 2)} are quantized, but the config has no quantization_config to say how. "
            "Give the config that they came with."
        )
    return request
