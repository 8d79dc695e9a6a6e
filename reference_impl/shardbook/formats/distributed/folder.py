"""What the two backends of a Megatron distributed checkpoint share: the marker, the common state and the pieces."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing
from shardbook.formats.destination import Destination
from shardbook.formats.format import Format, Found, Holds, unfinished
from shardbook.formats.lightning.hyper_parameters import model_config
from shardbook.formats.torchfile.loading import load_state, torch_load
from shardbook.formats.torchfile.saving import AnyTensor, torch_save
from shardbook.formats.torchfile.state_dicts import recorded_step
from shardbook.formats.writing import WriteOptions
from shardbook.formats.yaml_config import read_yaml
from shardbook.geometry import Box, Shape
from shardbook.objects import Objects, SavedObject
from shardbook.storage.location import File, Location
from shardbook.storage.manifest import Manifest
from shardbook.storage.output import Output
from shardbook.storage.unpickle import levels
from shardbook.tensors import LazyTensor, Mosaic, records_of

MARKER, COMMON = "metadata.json", "common.pt"
#: Set by `shardbook.open`, whose callers get real tensors in the common state and objects, whatever holds the folder.
state_in_memory = ContextVar("state_in_memory", default=False)
#: A folder that Megatron does not look in, for the model's config and tokenizer.
EXTRAS = "shardbook.extras"
#: Where Megatron-Bridge describes the model, and where it counts steps and samples.
RUN_CONFIG, TRAIN_STATE = "run_config.yaml", "train_state.pt"
_CHUNK_BYTES = 64 << 20


@dataclass
class CheckpointingConfig:
    """The content of ``metadata.json``: the backends that wrote a checkpoint."""

    sharded_backend: str
    sharded_backend_version: int = 1
    common_backend: str = "torch"
    common_backend_version: int = 1

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def read_config(folder: Location) -> CheckpointingConfig | None:
    """The folder's ``metadata.json``, or None if it has none, or one that is not Megatron's."""
    if not (folder / MARKER).is_file():
        return None
    fields = (folder / MARKER).file().read_json()
    if "sharded_backend" not in fields:
        return None
    config = CheckpointingConfig(
        **{name: fields[name] for name in CheckpointingConfig.__annotations__ if name in fields}
    )
    if [type(value) for value in vars(config).values()] != [str, int, str, int]:
        raise DamagedCheckpointError(f"{folder / MARKER} is damaged: it should name two backends and their versions.")
    return config


def recorded_backend(folder: Location) -> str | None:
    """The backend that ``metadata.json`` names: an empty name if the file is corrupt, and None if it is not there."""
    try:
        config = read_config(folder)
        return config.sharded_backend if config else None
    except DamagedCheckpointError:
        return ""


def without_marker(folder: Location) -> Found:
    return unfinished(
        f"{folder} is an unfinished distributed checkpoint: {MARKER}, which is written last, is missing. "
        "Use an earlier checkpoint. If each node kept its own shards, collect them with `shardbook join`."
    )


class Piece(NamedTuple):
    """What one rank writes of a tensor. With `flat_start`, `data` is a range of the flattened `box`."""

    key: str
    global_shape: Shape
    box: Box
    data: AnyTensor
    flat_start: int | None = None


class Shards(ABC):
    """The tensors and objects of a checkpoint folder. A tensor's chunks are looked up only when it is asked for."""

    #: How much to read at a time, if not what suits the storage.
    block_bytes: int | None = None

    def __init__(self, folder: Location, verify: bool = True, for_tools: bool = False) -> None:
        self.folder, self.verify = folder, verify
        self.for_tools = for_tools
        #: Whether large tensors of the common state and of objects are left in their files.
        self.has_lazy_state = for_tools and not state_in_memory.get()
        self._lost: list[DamagedCheckpointError] | None = None

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.folder) if self.verify else Manifest()

    @property
    def written_by_shardbook(self) -> bool:
        return bool(self.manifest.files) and "joined_from" not in self.manifest.notes

    @property
    @abstractmethod
    def described(self) -> Mapping[str, tuple[Shape, torch.dtype]]:
        """The logical shape and the dtype of each tensor."""

    @abstractmethod
    def tensor(self, key: str) -> Mosaic: ...

    def tensor_for(self, key: str, wanted: Sequence[Box]) -> Mosaic:
        """As `tensor`, for a caller that will read nothing but the `wanted` boxes."""
        return self.tensor(key)

    @abstractmethod
    def objects(self) -> Mapping[str, SavedObject]: ...

    def common(self) -> tuple[dict[Any, Any], File | None]:
        """The common state, and its file if it has one to itself."""
        file = (self.folder / COMMON).file()
        load = load_state if self.has_lazy_state else torch_load
        return as_common_state(load(file, verify=self.verify), file), file

    def checkpoint(self, format: str, details: dict[str, str], problems: tuple[str, ...] = ()) -> Checkpoint:
        config = read_config(self.folder) or CheckpointingConfig(format)
        if (config.sharded_backend_version, config.common_backend, config.common_backend_version) != (1, "torch", 1):
            raise CheckpointError(f"{self.folder / MARKER} asks for an unknown backend or version: {config}.")
        common, common_file = self.common()
        extras = (self.folder / EXTRAS).files()
        artifacts = {name.removeprefix("files/"): file for name, file in extras.items() if name.startswith("files/")}
        described = extras["config.json"].read_json() if "config.json" in extras else model_config(common, self.folder)
        bridges = (name for name in (RUN_CONFIG, TRAIN_STATE) if (self.folder / name).is_file())
        artifacts |= {name: (self.folder / name).file() for name in bridges}
        # Bridge saves no arguments. Where there are some, we derived its file from them, and they say more.
        if not described and "args" not in common and (self.folder / RUN_CONFIG).is_file():
            try:
                model = read_yaml(artifacts[RUN_CONFIG]).get("model")
                described = model if isinstance(model, dict) and "_target_" in model else {}
            except CheckpointError as error:
                problems += (str(error),)
        lost: list[DamagedCheckpointError] = []
        self._lost = lost
        checkpoint = Checkpoint(
            format,
            {key: self.tensor(key) for key in self.described},
            common,
            Objects(self.objects()),
            config=described,
            artifacts=artifacts,
            step=recorded_step(common),
            location=self.folder,
            details=details,
            notes=self.manifest.notes,
            problems=problems,
            saved_common=(common, common_file) if common_file else None,
            backend=format,
            has_rank_chunks=format == "torch_dist" and not self.written_by_shardbook,
            by_shardbook=self.written_by_shardbook,
        )
        if lost:
            lost[0].remains = checkpoint
            raise lost[0]
        return checkpoint

    def _data_file(self, name: str) -> File:
        file = (self.folder / name).file()
        file.block_bytes = self.block_bytes or file.block_bytes
        return file

    def _lose(self, error: DamagedCheckpointError) -> Callable[..., NoReturn]:
        """Raise `error`, or, while a whole checkpoint is being listed, put it off until the lost part is read."""
        if self._lost is None:
            raise error
        self._lost.append(error)

        def fail(*_: object) -> NoReturn:
            raise DamagedCheckpointError(*error.args)

        return fail


def as_common_state(value: Any, source: object) -> dict[Any, Any]:
    with parsing(source, "a common state"):
        if not isinstance(value, dict):
            raise TypeError(f"it holds {value!r:.100} where a dict should be")
        return value


def chunk_boxes(tensor: LazyTensor) -> list[Box]:
    """How an offline writer cuts a tensor. Other loaders read whole chunks, so none should be huge."""
    whole = Box.whole(tensor.shape)
    return list(whole.blocks(_CHUNK_BYTES // tensor.dtype.itemsize)) or [whole]


def fill_shared(checkpoint: Checkpoint, output: Output, backend: str, options: WriteOptions) -> None:
    """Write all that is not sharded."""
    if not options.team.leads:
        return
    if checkpoint.saved_common and checkpoint.saved_common[0] is checkpoint.common:
        unread = (each for level in levels(checkpoint.common) for each in level if isinstance(each, LazyTensor))
        for record in records_of(unread):  # copying the file would not compare their CRCs
            record.finish()
        output.copy(COMMON, checkpoint.saved_common[1])
    else:
        with output.create(COMMON) as sink:
            torch_save(checkpoint.common, sink, options.block_bytes)
    fill_extras(checkpoint, output)
    output.write_marker(MARKER, CheckpointingConfig(backend).encode())


def fill_extras(checkpoint: Checkpoint, output: Output) -> None:
    if checkpoint.config:
        output.write_bytes(f"{EXTRAS}/config.json", json.dumps(checkpoint.config, indent=2, default=str).encode())
    for name, file in checkpoint.artifacts.items():
        output.copy(f"{EXTRAS}/files/{name}", file)


def backend_format(own: Format, fill: Callable[[Checkpoint, Output, WriteOptions], None]) -> Format:
    """A backend's `own` part of its format, completed with what both backends share."""

    def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
        destination.write_folder(lambda output: fill(checkpoint, output, options), MARKER)

    def also_owns(folder: Location) -> list[str]:
        is_ours = recorded_backend(folder) is not None  # or the marker is somebody else's file of the same name
        return [*([MARKER] if is_ours else []), *own.also_owns(folder)]

    return own._replace(
        write=write,
        marker=MARKER,
        owns=(*own.owns, r"common\.pt", r"integrity\.json", r"shardbook\.extras/**"),
        also_owns=also_owns,
        pieces=(r"common\.pt", *own.pieces),
        dialect=Dialect.MEGATRON,
        holds=Holds.STATE | Holds.CONFIG | Holds.FILES,
        options=("tp", "pp", "ep"),
    )
