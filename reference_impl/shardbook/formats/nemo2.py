"""A NeMo 2 checkpoint: the model's description in ``context/``, and a distributed checkpoint in ``weights/``."""

from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.formats.format import NONE, Format, Found, Holds, matching, unfinished
from shardbook.formats.nemo import detect_sharded, files_under, read_sharded, sharded_files
from shardbook.formats.yaml_config import read_yaml
from shardbook.storage.location import Location
from shardbook.storage.tar import as_folder

_BESIDE_THE_WEIGHTS = ("context/**", r"weights/adapter_metadata\.json")


def _root(location: Location) -> Location | None:
    folder = location.parent if location.name == "weights" and location.is_dir() else as_folder(location)
    if folder is None or not any((folder / "context" / name).is_file() for name in ("model.yaml", "io.json")):
        return None
    return folder


def detect(location: Location) -> Found:
    root = _root(location)
    if root is None:
        return NONE
    if not (root / "weights").is_dir():
        return unfinished(f"{root} has the context/ of a NeMo 2 checkpoint, but no weights/ folder.")
    return detect_sharded(root / "weights")


def read(location: Location) -> Checkpoint:
    root = _root(location) or location
    weights = read_sharded(root / "weights")
    artifacts = files_under(root / "context")
    unread = [name for name in matching(root, _BESIDE_THE_WEIGHTS) if name.removeprefix("context/") not in artifacts]
    return replace(
        weights,
        format="nemo2",
        config=read_yaml(artifacts.pop("model.yaml")) if "model.yaml" in artifacts else {},
        artifacts=artifacts,
        location=location if location.is_file() else root,
        unread=unread,
    )


FORMAT = Format(
    "nemo2",
    detect,
    read,
    owns=_BESIDE_THE_WEIGHTS,
    also_owns=lambda folder: sharded_files(folder, "weights"),
    pieces=(r"weights/common\.pt|.*\.distcp",),
    dialect=Dialect.MEGATRON,
    holds=Holds.STATE | Holds.CONFIG | Holds.FILES,
)
