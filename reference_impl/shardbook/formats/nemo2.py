"""A NeMo 2 checkpoint: the model's description in ``context/``, and a distributed checkpoint in ``weights/``."""

from dataclasses import replace

from shardbook.checkpoint import Checkpoint
from shardbook.errors import DamagedCheckpointError
from shardbook.formats.nemo import files_under, read_sharded
from shardbook.formats.yaml_config import read_yaml
from shardbook.storage.location import Location
from shardbook.storage.tar import as_folder


def _root(location: Location) -> Location | None:
    folder = location.parent if location.name == "weights" and location.is_dir() else as_folder(location)
    if folder is None or not any((folder / "context" / name).is_file() for name in ("model.yaml", "io.json")):
        return None
    return folder


def detect(location: Location) -> bool:
    return _root(location) is not None


def read(location: Location) -> Checkpoint:
    root = _root(location) or location
    if not (root / "weights").is_dir():
        raise DamagedCheckpointError(f"{root} has the context/ of a NeMo 2 checkpoint, but no weights/ folder.")
    weights = read_sharded(root / "weights")
    artifacts = files_under(root / "context")
    details = dict(weights.details)
    if (root / "weights" / "adapter_metadata.json").is_file():
        details["adapter"] = "these are an adapter's weights, without its base model's"
    return replace(
        weights,
        format="nemo2",
        config=read_yaml(artifacts.pop("model.yaml")) if "model.yaml" in artifacts else {},
        artifacts=artifacts,
        location=location if location.is_file() else root,
        details=details,
    )
