"""Make Megatron-LM's trainer save and load through Shardbook, with no change to Megatron."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedObject
from shardbook.dist_checkpointing.core import maybe_load_config
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
from shardbook.dist_checkpointing.strategies.base import AsyncSaveShardedStrategy, SaveCommonStrategy
from shardbook.dist_checkpointing.strategies.megatron import adopt_strategy
from shardbook.errors import warn
from shardbook.storage.disk import copy_permissions, sync_folder
from shardbook.team import Team

__all__ = ["install"]

#: The releases whose trainer the interop tests run. What `install` replaces is not part of Megatron's API.
_KNOWN_VERSIONS = ("0.19.2",)
#: Features that bring their own storage, or need Megatron's own queue of saves.
_MEGATRON_ONLY = ("enable_msc", "inprocess_restart", "logits_save_dir")


def install() -> bool:
    """Send the saves and loads of Megatron-LM's trainer through Shardbook. Call it on each rank, before ``pretrain()``.

    Saves become atomic, loads check CRCs, and the files stay plain ``torch_dist`` checkpoints. The trainer's flags
    keep their meaning. If one of them needs Megatron's own code, a warning names it and Megatron does the work.

    Returns:
        Whether it is installed. If Megatron is absent, or is not version 0.19.2, this warns and changes nothing.
        A second call does nothing more.
    """
    try:
        version = getattr(importlib.import_module("megatron.core"), "__version__", "unknown").partition("+")[0]
        if version not in _KNOWN_VERSIONS:
            warn(
                f"install() changed nothing: it knows Megatron {', '.join(_KNOWN_VERSIONS)}, and this is {version}. "
                "Megatron will save and load by itself."
            )
            return False
        trainer, checkpointing, initialize, async_utils = (
            importlib.import_module(f"megatron.training{name}")
            for name in ("", ".checkpointing", ".initialize", ".async_utils")
        )
    except ImportError as error:
        warn(f"install() changed nothing: Megatron-LM's trainer cannot be imported ({error}).")
        return False
    if isinstance(checkpointing.dist_checkpointing, _Checkpointing):
        return True

    route, start_worker = _Route(trainer.get_args), initialize.init_persistent_async_worker

    def use_our_queue(*_: Any, **__: Any) -> None:
        vars(async_utils)["_async_calls_queue"] = AsyncCallsQueue()
        route.say(
            "Threads write the asynchronous saves, so --async-strategy, --async-ckpt-cpu-priority, "
            "--async-ckpt-io-priority and --async-ckpt-use-cpu-shm have no effect."
        )

    vars(checkpointing).update(
        dist_checkpointing=_Checkpointing(checkpointing.dist_checkpointing, route),
        maybe_msc=_Files(checkpointing.maybe_msc, route, checkpointing.get_checkpoint_tracker_filename("")),
    )
    vars(initialize)["init_persistent_async_worker"] = route.either(use_our_queue, start_worker)
    return True


class _Route:
    """Chooses between our code and Megatron's at each call, since the flags may be parsed after `install`."""

    def __init__(self, get_args: Callable[[], Any]) -> None:
        self.get_args = get_args
        self._warned: list[str] = []

    def is_ours(self) -> bool:
        args = self.get_args()
        flags = [f"--{name.replace('_', '-')}" for name in _MEGATRON_ONLY if getattr(args, name, None)]
        if args.ckpt_format != "torch_dist":
            flags.append(f"--ckpt-format {args.ckpt_format}")
        if args.non_persistent_ckpt_type == "local":
            flags.append("--non-persistent-ckpt-type local")
        if flags and flags != self._warned and Team.current().leads:
            self._warned = flags
            warn(f"Shardbook does not handle {', '.join(flags)}, so Megatron saves and loads by itself in this run.")
        return not flags

    def either(self, ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **options: (ours if self.is_ours() else theirs)(*args, **options)

    def say(self, message: str) -> None:
        """Add a line to the trainer's log, which is what its rank 0 prints."""
        if self.get_args().rank == 0:
            print(f"  [shardbook] {message}", flush=True)


class _Checkpointing:
    """Stands for Megatron's ``dist_checkpointing`` in the trainer. Other code that imports it gets the real one."""

    def __init__(self, theirs: Any, route: _Route) -> None:
        self._theirs, self._route = theirs, route
        ours: dict[str, Callable[..., Any]] = {
            "save": self._save,
            "load": self._load,
            "load_common_state_dict": dist_checkpointing.load_common_state_dict,
            "check_is_distributed_checkpoint": lambda folder: maybe_load_config(folder) is not None,
        }
        vars(self).update({name: route.either(call, getattr(theirs, name)) for name, call in ours.items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def _save(self, state: dict[str, Any], folder: str, strategy: Any = None, **options: Any) -> AsyncRequest | None:
        self._route.say(f"Saving {folder}")
        sharded, common = adopt_strategy(strategy), None
        if isinstance(sharded, AsyncSaveShardedStrategy) and sharded.can_handle_sharded_objects:
            sharded = _WithCommonState(sharded)
            common = sharded.common
        # After a crash the trainer saves a step for the second time.
        return dist_checkpointing.save(state, folder, sharded, common, overwrite=True, **options)

    def _load(
        self,
        state: dict[str, Any],
        folder: str,
        strategy: Any = None,
        *,
        verify_integrity: bool = False,
        **options: Any,
    ) -> Any:
        self._route.say(f"Loading {folder}")
        args = self._route.get_args()
        if args.ckpt_fully_parallel_load and args.ckpt_fully_parallel_load_exchange_algo != "broadcast":
            self._route.say("Shards are broadcast, so --ckpt-fully-parallel-load-exchange-algo has no effect.")
        if verify_integrity:  # to the trainer this means the SHA-256 of every file; CRCs are checked either way
            self._theirs.serialization.verify_integrity_manifest(folder)
        return dist_checkpointing.load(state, folder, strategy, **options)


class _WithCommonState(AsyncSaveShardedStrategy):
    """Has a sharded strategy write the common state as one more object, which is where Megatron 0.19 keeps it.

    Megatron prefers a ``common.pt`` and never removes one, so ours would outlive its own later save of the same step.
    """

    can_handle_sharded_objects = True

    def __init__(self, sharded: Any) -> None:
        super().__init__(sharded.backend, sharded.version)
        self._sharded = sharded
        self.common = _KeptCommonState("torch", 1)

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path) -> None:
        self._sharded.save(sharded_state_dict | self.common.entry, checkpoint_dir)

    def async_save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path) -> AsyncRequest:
        return self._sharded.async_save(sharded_state_dict | self.common.entry, checkpoint_dir)


class _KeptCommonState(SaveCommonStrategy):
    def save_common(self, common_state_dict: dict[str, Any], checkpoint_dir: Path) -> None:
        self.entry = {"common_state": ShardedObject("common_state", common_state_dict, (1,), (0,), Team.current().rank)}


class _Files:
    """Stands for the trainer's file functions. It rewrites the tracker in place, so a kill can leave that empty."""

    def __init__(self, theirs: Any, route: _Route, tracker: str) -> None:
        self._theirs, self._route, self._tracker = theirs, route, tracker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def open(self, path: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if mode == "w" and os.path.basename(path) == self._tracker and self._route.is_ours():
            return _replacing(Path(path).resolve())
        return self._theirs.open(path, mode, *args, **options)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[str]]:
    staged = path.with_name(f".{path.name}.part")
    with staged.open("w") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        copy_permissions(path, staged)
    staged.replace(path)
    sync_folder(path.parent)
