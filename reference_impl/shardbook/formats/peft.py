"""An adapter as the peft library saves it: adapter_config.json, and the trained tensors in one file."""

import re
from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.formats import hf
from shardbook.formats.destination import Destination
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds, State
from shardbook.formats.hf import ADAPTER_CONFIG
from shardbook.formats.writing import WriteOptions
from shardbook.storage.location import Location
from shardbook.storage.manifest import MANIFEST, Manifest

#: In the order in which peft looks.
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def _weights_in(folder: Location) -> list[str]:
    return [name for name in _WEIGHTS if (folder / name).is_file()]


def detect(location: Location) -> Found:
    if not location.is_dir():
        return NONE
    has_config, has_weights = (location / ADAPTER_CONFIG).is_file(), bool(_weights_in(location))
    if has_config == has_weights:
        return WHOLE if has_config else NONE
    state = State.UNFINISHED if has_weights and (location / MANIFEST).is_file() else State.PART
    return Found(
        state, f"{location} is half of a peft adapter: {_WEIGHTS[0] if has_config else ADAPTER_CONFIG} is missing."
    )


def read(location: Location) -> Checkpoint:
    weights, *unread = _weights_in(location)
    config = (location / ADAPTER_CONFIG).file().read_json()
    details = {"weights": weights} | ({"writer": f"peft {config['peft_version']}"} if "peft_version" in config else {})
    return Checkpoint(
        "peft",
        hf.read_shard(location / weights),
        config=config,
        artifacts=hf.artifacts_in(location),
        location=location,
        details=details,
        notes=Manifest.read(location).notes,
        unread=unread,
    )


def with_adapter_config(checkpoint: Checkpoint) -> Checkpoint:
    """An adapter's weights file opens as bare tensors. This gives it the config that lies beside it."""
    file = checkpoint.location
    if checkpoint.config or file is None or file.name not in _WEIGHTS or detect(file.parent) != WHOLE:
        return checkpoint
    config, artifacts = (file.parent / ADAPTER_CONFIG).file().read_json(), hf.artifacts_in(file.parent)
    return replace(checkpoint, config=config, artifacts=artifacts)


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    hf.write_folder(checkpoint, destination, options, {_WEIGHTS[0]: checkpoint.tensors}, ADAPTER_CONFIG)


FORMAT = Format(
    "peft",
    detect,
    read,
    write,
    marker=ADAPTER_CONFIG,
    owns=tuple(map(re.escape, (ADAPTER_CONFIG, *_WEIGHTS))),
    dialect=Dialect.PEFT,
    holds=Holds.CONFIG | Holds.FILES,
)
