"""A Hugging Face model folder: config.json, weights in one file or in indexed shards, and the tokenizer's files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, printable, some
from shardbook.formats.destination import Destination
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds, State, matching, unfinished
from shardbook.formats.safetensors import read_tensors, write_tensors
from shardbook.formats.torchfile.loading import torch_load
from shardbook.formats.torchfile.state_dicts import flatten
from shardbook.formats.writing import WriteOptions
from shardbook.storage.location import File, Location, locate
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.output import Output
from shardbook.storage.sink import Digest
from shardbook.tensors import LazyTensor

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
#: In a folder that has this file, transformers looks for an adapter's weights too.
ADAPTER_CONFIG = "adapter_config.json"
DEFAULT_SHARD_SIZE = 5 * 10**9
#: Where the weights may be, in the order in which transformers looks.
_ENTRY_POINTS = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")
_WEIGHTS = (*map(re.escape, _ENTRY_POINTS), _SHARD.pattern)
_ARTIFACTS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*")
_CHAT_TEMPLATES = r"additional_chat_templates/.*\.jinja"
#: What transformers saves with a model besides its config and weights.
EXTRAS = (
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|.*\.tiktoken",
    r"chat_template\.(jinja|json)",
    _CHAT_TEMPLATES,
    r"generation_config\.json",
    r"(video_)?(pre)?processor_config\.json",
)
_HUB_NAME = re.compile(r"([A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*)(?:@(\S+))?", re.ASCII)
_FILE_SUFFIXES = (".nemo", ".qnemo", ".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".json", ".tar", ".gz", ".distcp")


def detect(location: Location) -> Found:
    names = location.names() if location.is_dir() else []
    has_entry = any(name in _ENTRY_POINTS for name in names)
    if not (has_entry or any(map(_SHARD.fullmatch, names))):
        reason = f"{location} has a model's {CONFIG}, but none of {some(_ENTRY_POINTS)}."
        return Found(State.PART, reason) if CONFIG in names and "model_type" in _settings(location, CONFIG) else NONE
    if not {CONFIG, MANIFEST, INDEX}.intersection(names):
        return NONE
    if not has_entry:
        return unfinished(f"{location} has shards but no {INDEX}. Its download or its save was cut off.")
    if CONFIG not in names and MANIFEST in names:
        return unfinished(f"{location} has no {CONFIG}, which is written last: its save was cut off.")
    return WHOLE


def _settings(folder: Location, name: str) -> dict[str, Any]:
    with contextlib.suppress(CheckpointError):
        return (folder / name).file().read_json()
    return {}


def _named_files(folder: Location) -> Iterator[str]:
    """The shards that an index lists, and for a model with its own code, the modules that transformers loads."""
    for index in (name for name in _ENTRY_POINTS if name.endswith(".json")):
        if isinstance(shards := _settings(folder, index).get("weight_map"), dict):
            yield from filter(re.compile(r"[\w-][\w.-]*\.(safetensors|bin)").fullmatch, {*map(str, shards.values())})
    modules = re.findall(r"'(\w+)\.\w+'", str(_settings(folder, CONFIG).get("auto_map")))
    for module in modules:
        if (folder / f"{module}.py").is_file():
            yield f"{module}.py"
            code = (folder / f"{module}.py").file().head(1 << 20).decode(errors="replace")
            modules += set(re.findall(r"from \.(\w+) import", code)).difference(modules)


def read(location: Location) -> Checkpoint:
    names, manifest = location.names(), Manifest.read(location)
    entry = next(name for name in _ENTRY_POINTS if name in names)
    promised: dict[str, str] = {}
    if entry.endswith(".json"):
        with parsing(location / entry, "an index of shards"):
            promised = {name: str(shard) for name, shard in (location / entry).file().read_json()["weight_map"].items()}
    shards = sorted(set(promised.values())) if entry.endswith(".json") else [entry]
    if not shards:
        raise DamagedCheckpointError(f"{location / entry} lists no tensors.")
    tensors: dict[str, LazyTensor] = {}
    for shard in shards:
        found = read_shard(location / shard)
        if twice := sorted(found.keys() & tensors.keys()):
            raise DamagedCheckpointError(f"{location / shard} holds {some(twice)}, and so does another shard.")
        tensors |= found
    if missing := [f"{name} (in {shard})" for name, shard in promised.items() if name not in tensors]:
        raise DamagedCheckpointError(f"{location / entry} lists tensors that are not there: {some(missing)}.")
    config = (location / CONFIG).file().read_json() if CONFIG in names else {}
    details = {"weights": entry if len(shards) == 1 else f"{len(shards)} shards, listed in {entry}"}
    if version := config.get("transformers_version"):
        details["writer"] = f"transformers {version}"
    if CONFIG not in names:
        details["config"] = f"there is no {CONFIG}, as in the exports of PyTorch's DCP and torchtitan"
    return Checkpoint(
        "hf",
        tensors,
        config=config,
        artifacts=artifacts_in(location),
        location=location,
        details=details,
        notes=manifest.notes,
        unread=[name for name in matching(location, _WEIGHTS) if name not in (entry, *shards)],
    )


def artifacts_in(folder: Location) -> dict[str, File]:
    names = [name for name in folder.names() if _is_artifact(name) and (folder / name).is_file()]
    return {name: (folder / name).file() for name in (*names, *matching(folder, [_CHAT_TEMPLATES]))}


def _is_artifact(name: str) -> bool:
    ours = name in (CONFIG, ADAPTER_CONFIG, MANIFEST) or name.endswith(".index.json") or name.startswith(".")
    return not ours and any(Path(name).match(pattern) for pattern in _ARTIFACTS)


def read_shard(location: Location) -> dict[str, LazyTensor]:
    file = location.file()
    if location.name.endswith(".safetensors"):
        return read_tensors(file)[0]
    with parsing(file, "a state dict"):
        tensors = flatten(dict(torch_load(file, lazy=True)), file)
        for name, tensor in tensors.items():
            if not isinstance(tensor, LazyTensor):
                raise TypeError(f"{name!r} is not a tensor")
            if tensor.record is not None:
                tensor.record.name = name
        return tensors


def from_hub(name: str) -> Location | None:
    """Download ``owner/model`` or ``owner/model@revision``. None if `name` is more likely a mistyped path."""
    match = _HUB_NAME.fullmatch(name)
    if not match or name.endswith(_FILE_SUFFIXES) or os.path.exists(name.partition("/")[0]):
        return None
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise CheckpointError(
            f"{name} does not exist. If it names a model on the Hugging Face hub, run: pip install huggingface_hub"
        ) from None
    for weights in ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*"):
        try:
            patterns = [*_ARTIFACTS, weights]
            folder = locate(
                snapshot_download(match[1], revision=match[2], allow_patterns=patterns, ignore_patterns="*/*")
            )
        except Exception as error:  # the hub's client raises many unrelated types
            cause = printable(str(error).strip().partition("\n")[0] or type(error).__name__)
            raise CheckpointError(
                f"{name} does not exist, and could not be fetched from the Hugging Face hub: {cause}"
            ) from error
        if any(matching(folder, [*_WEIGHTS, r"adapter_model\.\w+"])):
            break
    return folder


def _shards(tensors: Mapping[str, LazyTensor], limit: int) -> dict[str, dict[str, LazyTensor]]:
    """Fill files in order, up to `limit` bytes each. A larger tensor gets a file to itself."""
    groups: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": each for number, each in enumerate(groups, 1)}


def _read_back(file: File, written: Digest) -> None:
    """Check that a shard holds what went into it, by the CRC that was taken on the way in."""
    found = Digest.joined(map(Digest.of, file.windows()))
    if found != written:
        raise CheckpointError(f"{file} is corrupt: it does not read back as it was written. Check the disk.")


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    shards = _shards(checkpoint.tensors, options.max_shard_size or DEFAULT_SHARD_SIZE)
    write_folder(checkpoint, destination, options, shards, CONFIG)


def write_folder(
    checkpoint: Checkpoint,
    destination: Destination,
    options: WriteOptions,
    shards: Mapping[str, Mapping[str, LazyTensor]],
    config_name: str,
) -> None:
    """Write the `shards` as safetensors files, then the artifacts, and the config last."""

    def fill(output: Output) -> None:
        sizes = {name: sum(each.nbytes for each in tensors.values()) for name, tensors in shards.items()}
        for name in options.team.share(list(shards), sizes.__getitem__):
            with output.create(name, sizes[name]) as sink:
                write_tensors(sink, shards[name], options)
            _read_back((output.location / name).file(), output.written[name])
        if not options.team.leads:
            return
        if len(shards) > 1:
            weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
            output.write_bytes(INDEX, _json({"metadata": {"total_size": checkpoint.nbytes}, "weight_map": weight_map}))
        for name, file in checkpoint.artifacts.items():
            if name not in (CONFIG, config_name, INDEX, MANIFEST, *shards):
                output.copy(name, file)
        output.write_marker(config_name, _json(checkpoint.config))

    destination.write_folder(fill, config_name)


def _json(value: Mapping[str, object]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True, default=str) + "\n").encode()


FORMAT = Format(
    "hf",
    detect,
    read,
    write,
    marker=CONFIG,
    owns=(re.escape(CONFIG), *_WEIGHTS),
    also_owns=_named_files,
    extras=EXTRAS,
    dialect=Dialect.HF,
    holds=Holds.CONFIG | Holds.FILES | Holds.CODES,
    options=("max_shard_size",),
)
