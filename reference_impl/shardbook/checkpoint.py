"""What every format is read into, and written from.

A `Checkpoint` keeps three things apart. Its `format` is the container, which holds the bytes. Its `dialect` says what
the names and the config mean. Its `arrangement` and `parallel` are the layout, which says which rank held what.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from shardbook.errors import CheckpointError
from shardbook.objects import Objects
from shardbook.storage.location import File, Location
from shardbook.tensors import LazyTensor, as_lazy


class Dialect(enum.Enum):
    """Whose conventions the names and the config follow, as far as the container tells."""

    HF = "Hugging Face"
    #: The state dict of a transformers model as a trainer held it: perhaps wrapped, and not checked against its config.
    TRANSFORMERS = "a transformers model in training"
    #: Only a target has this one. As a source, torchtitan's names are recognised in any container.
    TORCHTITAN = "torchtitan"
    MEGATRON = "Megatron Core"
    #: Only a target has this one: Megatron Core's names, with what a trainer needs around them.
    MEGATRON_LM = "Megatron-LM's trainer"
    NEMO = "NeMo 1"
    LIGHTNING = "Lightning"
    TENSORRT_LLM = "TensorRT-LLM"
    #: An adapter for a model that has Hugging Face's names.
    PEFT = "peft"
    #: The names of whichever module was trained, which its trainer needs unchanged in order to resume.
    MODULE = "the trained module"


class Arrangement(enum.Enum):
    """How the weights were saved."""

    TENSORS = "named tensors"
    STATE_DICT = "one module's state dict"
    RANK_FILES = "a state dict for each rank"
    SHARDED = "a sharded state dict"


class Rank(NamedTuple):
    """A place in the grid of tensor, pipeline and expert parallelism."""

    tp: int = 0
    pp: int = 0
    ep: int = 0


class Parallel(NamedTuple):
    """The size of that grid."""

    tp: int = 1
    pp: int = 1
    ep: int = 1

    def ranks(self) -> Iterator[Rank]:
        return (Rank(tp, pp, ep) for tp in range(self.tp) for pp in range(self.pp) for ep in range(self.ep))

    def __str__(self) -> str:
        return f"TP{self.tp} x PP{self.pp}" + f" x EP{self.ep}" * (self.ep > 1)


@dataclass(frozen=True, repr=False, eq=False)
class Checkpoint:
    """Named lazy tensors, and the small things stored with them.

    Tools never change one. To change it yourself, make another with :meth:`edit`.
    """

    #: The name of the format, such as ``torch_dist`` or ``nemo``.
    format: str
    #: The tensors by stored name, in their logical, global shapes.
    tensors: Mapping[str, LazyTensor]
    #: The state that is not sharded: arguments, counters, schedules. A large tensor in it may be lazy, like `tensors`.
    common: dict[Any, Any] = field(default_factory=dict)
    #: The sharded objects, by names like ``rng_state/shard_0_2``.
    objects: Objects = field(default_factory=Objects)
    #: The model's configuration as the format stores it, or an empty dict.
    config: dict[str, Any] = field(default_factory=dict)
    #: Files that travel with the model, such as its tokenizer. Each has ``size`` and ``read_bytes()``.
    artifacts: Mapping[str, File] = field(default_factory=dict)
    #: The training step, if it is recorded.
    step: int | None = None
    #: Where the checkpoint was read from.
    location: Location | None = None
    #: Facts about the layout and the writer, only for ``inspect`` to show.
    details: dict[str, str] = field(default_factory=dict)
    #: What Shardbook recorded when it wrote the checkpoint, such as the sources of an average.
    notes: dict[str, Any] = field(default_factory=dict)
    #: What is wrong but does not stop the tensors being read, such as a missing artifact.
    problems: tuple[str, ...] = ()
    #: Files of its own, by relative name, whose content is in none of the fields above.
    unread: Sequence[str] = ()
    #: `common` and the file it came from. While `common` is that same object, writers copy the file.
    saved_common: tuple[dict[Any, Any], File] | None = None
    #: Whose conventions the names and the config follow, or None if the container does not tell.
    dialect: Dialect | None = None
    #: How the weights were saved: as plain tensors, as one state dict, as a file for each rank, or in shards.
    arrangement: Arrangement = Arrangement.TENSORS
    #: Where each rank saved its own file, the sizes of tensor, pipeline and expert parallelism.
    parallel: Parallel = Parallel()
    #: Each rank's state dicts: one, or several in a virtual pipeline. A format reads and writes these as they are,
    #: since joining and cutting them takes knowledge of the model. `shardbook.open` joins them into `tensors`.
    ranks: Mapping[Rank, Sequence[dict[str, Any]]] = field(default_factory=dict)
    #: The format of the distributed checkpoint that this is, or holds.
    backend: str | None = None
    #: Whether each stored piece of a tensor is one that a training rank held.
    has_rank_chunks: bool = False
    #: Whether the files hold optimizer state that was not read.
    has_unread_optimizer: bool = False
    #: Whether Shardbook is known to have written it.
    by_shardbook: bool = False
    #: The tensors and the config that `shardbook.open` found, which show what has been edited since.
    as_opened: tuple[Mapping[str, LazyTensor], dict[str, Any]] | None = None

    def edit(
        self,
        *,
        tensors: Mapping[str, LazyTensor | torch.Tensor] | None = None,
        config: Mapping[str, Any] | None = None,
        common: Mapping[Any, Any] | None = None,
    ) -> "Checkpoint":
        """A new checkpoint, for :func:`shardbook.convert` to write. Nothing is read, and no file changes.

        Each argument replaces that whole mapping, so a tensor that `tensors` does not name is left out.

        Args:
            tensors: Lazy tensors from any checkpoint, or real ones. A real one is not copied until it is written.
            config: The model's configuration, in the words of this checkpoint's format.
            common: The state that is not sharded. Megatron-LM keeps its architecture here, under ``args``.
        """
        for name, given in (("tensors", tensors), ("config", config), ("common", common)):
            if not isinstance(given, Mapping | None):
                raise CheckpointError(f"Expected a dict for `{name}`, found a {type(given).__name__}.")
        tensors, once = self.tensors if tensors is None else tensors, dict[int, LazyTensor]()
        if odd := [name for name in tensors if not (isinstance(name, str) and name)]:
            raise CheckpointError(f"A tensor's name must be text, not {odd[0]!r}.")
        entries = list(tensors.items())  # this keeps each alive, so that equal ids mean tied weights
        return replace(
            self,
            tensors={name: once.setdefault(id(each), as_lazy(each, name)) for name, each in entries},
            config=dict(self.config if config is None else config),
            common=dict(self.common if common is None else common),
            objects=Objects(self.objects.entries | self.objects.loaded),
        )

    @property
    def nbytes(self) -> int:
        """The size of all the tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint with {len(self.tensors)} tensors>"
