"""A ``.nemo``: ``model_config.yaml``, the weights and the artifacts, in a tar or a folder."""

import copy
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Arrangement, Checkpoint, Dialect, Parallel
from shardbook.errors import CheckpointError, DamagedCheckpointError, some, warn
from shardbook.formats import rank_files
from shardbook.formats.destination import Destination
from shardbook.formats.distributed import torch_dist, zarr
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds, candidates, read_metadata, unfinished
from shardbook.formats.torchfile import state_dicts
from shardbook.formats.torchfile.saving import torch_save
from shardbook.formats.writing import WriteOptions
from shardbook.formats.yaml_config import read_yaml, yaml_bytes
from shardbook.storage.location import File, Location
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.output import Output
from shardbook.storage.reading import unchanged
from shardbook.storage.sink import Sink
from shardbook.storage.tar import TarLocation, as_folder, tar_output
from shardbook.team import Team

CONFIG, WEIGHTS_FILE, WEIGHTS_FOLDER = "model_config.yaml", "model_weights.ckpt", "model_weights"
_REFERENCE = "nemo:"
_PACKED_NAME = re.compile(r"[0-9a-f]{32}_.+")


def _is_weights(name: str) -> bool:
    return name in (WEIGHTS_FILE, WEIGHTS_FOLDER) or bool(rank_files.RANK_FOLDER.fullmatch(name))


def _top(location: Location) -> Location | None:
    """The folder that holds the members, if `location` is a .nemo."""
    folder = as_folder(location)
    if folder is None:
        return None
    if location.is_dir():  # a Hugging Face folder may keep a model_config.yaml for reference
        is_nemo = (folder / CONFIG).is_file() and (
            any(map(_is_weights, folder.names())) or not (folder / "config.json").exists()
        )
        return folder if is_nemo else None
    # People who pack one by hand often include the folder itself.
    enclosed = [child for child in folder.children() if (child / CONFIG).is_file()]
    if (folder / CONFIG).is_file() or (folder / WEIGHTS_FILE).is_file():
        return folder
    return enclosed[0] if len(enclosed) == 1 else None


def detect(location: Location) -> Found:
    folder = _top(location)
    if folder is None:
        return NONE
    return WHOLE if any(map(_is_weights, folder.names())) else unfinished(f"{folder / WEIGHTS_FILE} is missing.")


def read(location: Location) -> Checkpoint:
    folder = _top(location) or location
    manifest = Manifest.read(folder)
    config = read_yaml(read_metadata(manifest, folder, CONFIG))
    if isinstance(config.get("model"), dict) and "target" not in config:
        config = config["model"]
    weights = read_sharded(folder / WEIGHTS_FOLDER) if (folder / WEIGHTS_FOLDER).is_dir() else _read(folder, config)

    artifacts = files_under(folder, skip=lambda name: name in (CONFIG, MANIFEST) or _is_weights(name))
    container = "gzip tar" if isinstance(folder, TarLocation) and folder.compressed else "tar"
    if not isinstance(folder, TarLocation):
        # The folder may hold anything else, the archive that it was unpacked from included.
        named = {posixpath.basename(text.removeprefix(_REFERENCE)) for _, _, text in _texts(config)}
        artifacts = {name: file for name, file in artifacts.items() if name in named or _PACKED_NAME.fullmatch(name)}
        container = "folder"
    problems = [
        f"The config names the artifact {holder[key]!r}, which is not in {location}."
        for holder, key in _broken_references(config, artifacts)
    ]
    if location.is_file() and str(folder) != str(location):
        problems.append(f"The members lie inside the folder {folder.name!r}, where NeMo will not look for them.")
    details = {"container": container, **weights.details}
    if "nemo_version" in config:
        details["NeMo version"] = str(config["nemo_version"])
    return replace(
        weights,
        format="nemo",
        config=config,
        artifacts=artifacts,
        location=location,
        details=details,
        notes=manifest.notes,
        by_shardbook=bool(manifest.files),
        problems=(*weights.problems, *problems),
    )


def _backend(folder: Location) -> tuple[Format | None, Found]:
    return next(candidates(folder, (zarr.FORMAT, torch_dist.FORMAT)), (None, NONE))


def detect_sharded(folder: Location) -> Found:
    """How much there is of the distributed checkpoint that a container should hold in `folder`."""
    return _backend(folder)[1] or unfinished(
        f"{folder} should hold a distributed checkpoint, but has no metadata.json."
    )


def sharded_files(container: Location, name: str) -> list[str]:
    """The files of the distributed checkpoint in a container's folder `name`."""
    backend, _ = _backend(container / name)
    return [f"{name}/{each}" for each in backend.files(container / name)] if backend else []


def read_sharded(folder: Location) -> Checkpoint:
    """The distributed checkpoint that a container holds in `folder`, of either backend."""
    with unchanged(folder) as folder:
        backend, found = _backend(folder)
        if backend is None or found != WHOLE:
            raise DamagedCheckpointError(detect_sharded(folder).reason)
        weights = backend.read(folder)
    details = {"weights": "sharded", "backend": weights.format, **weights.details}
    return replace(weights, details=details, arrangement=Arrangement.SHARDED)


def _read(folder: Location, config: Mapping[str, Any]) -> Checkpoint:
    """Regular weights: one file, or one for each rank."""
    if (folder / WEIGHTS_FILE).is_file() or not rank_files.rank_folders(folder):
        state = state_dicts.load_dict(folder / WEIGHTS_FILE)
        tensors, objects = state_dicts.tensors_and_objects(state_dicts.flatten(state, folder / WEIGHTS_FILE))
        common, details = state_dicts.module_versions(state), {"weights": "regular"}
        return Checkpoint("nemo", tensors, common, objects, details=details, arrangement=Arrangement.STATE_DICT)
    parallel, files = rank_files.find_rank_files(folder, WEIGHTS_FILE, config)
    ranks = {rank: [state_dicts.flatten(state_dicts.load_dict(file), file)] for rank, file in files.items()}
    return rank_files.unmerged("nemo", ranks, parallel)


def files_under(folder: Location, skip: Callable[[str], bool] = lambda name: False) -> dict[str, File]:
    """Candidate artifacts: all of an archive's files, and those near the top of any other folder."""
    depth = 32 if isinstance(folder, TarLocation) else 2
    return folder.files(lambda name: "/._" in f"/{name}" or skip(name), depth)  # macOS adds ._ files to what it packs


def _texts(value: Any) -> Iterator[tuple[Any, Any, str]]:
    """Each string in a config, after the container and the key that hold it."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            yield value, key, item
        elif isinstance(item, dict | list):
            yield from _texts(item)


def _broken_references(config: dict[str, Any], artifacts: Mapping[str, File]) -> list[tuple[Any, Any]]:
    members = {*artifacts, *(name.partition("/")[0] for name in artifacts)}
    return [
        (holder, key)
        for holder, key, text in _texts(config)
        if text.startswith(_REFERENCE) and text.removeprefix(_REFERENCE) not in members
    ]


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    """Pack a plain tar. The weights are sharded, or in a file for each of `checkpoint.ranks`, or in one file."""
    if reserved := [name for name in checkpoint.artifacts if name in (CONFIG, MANIFEST) or _is_weights(name)]:
        raise CheckpointError(f"An artifact cannot be named {some(reserved)}: a .nemo uses that name itself.")
    config = copy.deepcopy(checkpoint.config)
    for holder, key in _broken_references(config, checkpoint.artifacts):
        warn(f"The artifact {holder[key]!r} is missing, so the field {key!r} is left empty in {CONFIG}.")
        holder[key] = None
    sharded = checkpoint.arrangement is Arrangement.SHARDED
    states = {} if sharded else _regular_files(checkpoint, config)

    def fill(sink: Sink) -> None:
        with tar_output(sink, destination.target, checkpoint.notes, options.compress) as output:
            for name, file in checkpoint.artifacts.items():
                output.copy(name, file)
            output.write_bytes(CONFIG, yaml_bytes(config))
            if sharded:
                _write_sharded(checkpoint, output, options)
            for name, state in states.items():
                with output.create(name) as member:
                    torch_save(state, member, options.block_bytes, options.progress)

    destination.write_file(fill)


def _write_sharded(checkpoint: Checkpoint, output: Output, options: WriteOptions) -> None:
    backend = zarr if checkpoint.format == "nemo" and checkpoint.backend == "zarr" else torch_dist
    with output.subfolder(WEIGHTS_FOLDER) as inner:
        # A tar is one stream, so the leader writes all of it.
        backend.fill(replace(checkpoint, config={}, artifacts={}, notes={}), inner, replace(options, team=Team()))


def _regular_files(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    """The state dict of each weights file. `config` is made to state their layout."""
    extra = [name for name in checkpoint.tensors if name.startswith("optimizer.state.")]
    if extra:
        raise CheckpointError(f"A .nemo holds no optimizer state, such as {some(extra, 2)}. Pass --no-optimizer.")
    if sharded := [name for name in checkpoint.objects if "/shard_" in name]:
        raise CheckpointError(f"Regular weights cannot hold sharded objects, such as {some(sharded, 2)}.")
    parallel = checkpoint.parallel if checkpoint.ranks else Parallel()
    if checkpoint.arrangement is Arrangement.RANK_FILES:
        config.update(rank_files.with_parallel(config, parallel))
    if parallel == Parallel():
        entries = {**checkpoint.tensors, **checkpoint.objects}
        return {WEIGHTS_FILE: state_dicts.as_state_dict(entries, checkpoint.common)}
    ranks = checkpoint.ranks.items()
    return {f"{rank_files.nemo_folder(rank, parallel)}/{WEIGHTS_FILE}": state for rank, (state,) in ranks}


_WEIGHTS_FILES = (re.escape(WEIGHTS_FILE), f"({rank_files.RANK_FOLDER.pattern})/{re.escape(WEIGHTS_FILE)}")
FORMAT = Format(
    "nemo",
    detect,
    read,
    write,
    marker=CONFIG,
    owns=(re.escape(CONFIG), WEIGHTS_FOLDER, *_WEIGHTS_FILES, _PACKED_NAME.pattern),
    also_owns=lambda folder: sharded_files(folder, WEIGHTS_FOLDER),
    pieces=_WEIGHTS_FILES,
    dialect=Dialect.NEMO,
    holds=Holds.STATE | Holds.CONFIG | Holds.FILES,
    options=("tp", "pp"),
    suffix=".nemo",
    is_export=True,
)
