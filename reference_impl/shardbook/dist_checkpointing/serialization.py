"""The entry points: save, load, and ask what a checkpoint holds."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.dist_checkpointing import integrity, validation
from shardbook.dist_checkpointing.consistency import warn_of_differences
from shardbook.dist_checkpointing.context import Job
from shardbook.dist_checkpointing.core import maybe_load_config
from shardbook.dist_checkpointing.dict_utils import Path, dict_list_map_outplace, nested_values
from shardbook.dist_checkpointing.mapping import ShardedObject, ShardedStateDict, StateDict
from shardbook.dist_checkpointing.state_dict import Parts, leaves_at, nest
from shardbook.dist_checkpointing.strategies.async_utils import AsyncRequest, wait_for_background
from shardbook.dist_checkpointing.strategies.base import (
    AsyncSaveShardedStrategy,
    LoadCommonStrategy,
    LoadShardedStrategy,
    SaveCommonStrategy,
    SaveShardedStrategy,
    StrategyAction,
    get_default_strategy,
)
from shardbook.dist_checkpointing.strategies.megatron import adopt_strategy
from shardbook.dist_checkpointing.validation import StrictHandling
from shardbook.errors import CheckpointError, DamagedCheckpointError, some, warn
from shardbook.formats.destination import Destination
from shardbook.formats.distributed import torch_dist, zarr
from shardbook.formats.distributed.folder import MARKER, CheckpointingConfig
from shardbook.formats.registry import FORMATS
from shardbook.formats.writing import WriteOptions
from shardbook.gc_pause import without_collections
from shardbook.storage.commit import Stage
from shardbook.storage.location import PathLike, locate
from shardbook.storage.reading import unchanged
from shardbook.storage.unpickle import foreign_names
from shardbook.team import Team

Backend = tuple[str, int]


@without_collections()
def save(
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: PathLike,
    sharded_strategy: SaveShardedStrategy | Backend | None = None,
    common_strategy: SaveCommonStrategy | Backend | None = None,
    validate_access_integrity: bool = True,
    async_sharded_save: bool = False,
    preprocess_common_before_consistancy_check: Callable[[StateDict], StateDict] | None = None,
    *,
    overwrite: bool = False,
    content_metadata: dict[str, Any] | None = None,
    async_strategy: str | None = None,
    verify_integrity: bool = False,
) -> AsyncRequest | None:
    """Save a sharded state dict. Collective: every rank calls it, and if one fails all raise.

    1. Build the factories, and set local objects aside.
    2. Check that the main replicas cover each tensor exactly once.
    3. Write rank 0's common state, and every rank's main replicas, into a staging folder. Warn if another rank's
       common state differs.
    4. Sync the files, write ``metadata.json``, and move the folder into place.

    Args:
        sharded_state_dict: Nested dicts and lists. Sharded wrappers, ours or Megatron's, and DTensors are sharded,
            and all other leaves are common state. It is not changed.
        checkpoint_dir: A folder that all ranks see, or an fsspec URL. It is made if need be.
        sharded_strategy: A strategy, or ``(backend, version)``. By default, ``("torch_dist", 1)``.
        common_strategy: Likewise. By default, ``("torch", 1)``.
        validate_access_integrity: Whether to do step 2, and to compare the common states.
        async_sharded_save: Copy the shards to host memory, and return a request that does the rest.
        preprocess_common_before_consistancy_check: Given the common state, returns what the ranks should compare.
            It does not affect what is saved.
        overwrite: Replace the checkpoint that is there. Until the new one is complete, the old one stays. Other
            files in the folder are never touched.
        content_metadata: Stored in the common state under that name, less Megatron's ``dp_cp_group``.
        async_strategy: Megatron's ``"mcore"`` or ``"nvrx"``. Either way, threads do the writing.
        verify_integrity: Also write ``integrity.json``, the SHA-256 of each file, which Megatron's ``load`` needs
            when it is given the same keyword. CRCs are always written.

    Returns:
        The request to schedule if the save is asynchronous, and otherwise None.
    """
    team, stage = Team.current(), None
    if not async_sharded_save:
        wait_for_background()  # or an older save could land on top of this one
    try:
        with team.together():
            _refuse_newer_order(common_strategy, "save")
            if async_strategy not in (None, "mcore", "nvrx"):
                raise CheckpointError(f"async_strategy={async_strategy!r} is not one of mcore, nvrx.")
            sharded = _strategy(sharded_strategy or ("torch_dist", 1), StrategyAction.SAVE_SHARDED, SaveShardedStrategy)
            common = _strategy(common_strategy or ("torch", 1), StrategyAction.SAVE_COMMON, SaveCommonStrategy)
            if async_sharded_save and not isinstance(sharded, AsyncSaveShardedStrategy):
                raise CheckpointError(f"{sharded} cannot save asynchronously.")
            parts = Parts(sharded_state_dict, team)
            validation.require_loadable(parts.shards.values())
            if validate_access_integrity:
                validation.validate_access(parts.shards.values(), team)

            options, nothing = WriteOptions(overwrite, team=team), Checkpoint(sharded.backend, {})
            stage = Destination(locate(checkpoint_dir), nothing, options, FORMATS, share_folder=True).stage(MARKER)
            folder = Job(stage.output.location, stage.output).folder
            config = CheckpointingConfig(sharded.backend, sharded.version, common.backend, common.version)
            stage.output.write_marker(MARKER, config.encode())
            common_state = parts.common()
            if content_metadata is not None:
                common_state["content_metadata"] = _without_process_group(content_metadata)
            shards, objects = _divide(parts.shards, sharded)
            common.save_common(common_state, folder)
            if objects:
                common.save_sharded_objects(nest(objects), folder)
            compared = common_state if validate_access_integrity else {}
            if validate_access_integrity and preprocess_common_before_consistancy_check:
                compared = preprocess_common_before_consistancy_check(dict_list_map_outplace(lambda x: x, compared))
            # Even with nothing to compare, this keeps all ranks out of the strategy if one has failed.
            warn_of_differences(compared, team)
            commit = functools.partial(_commit, stage, verify_integrity)
            if async_sharded_save:
                return _commit_after(sharded.async_save(nest(shards), folder), stage, commit)
            sharded.save(nest(shards), folder)
            commit()
            return None
    except BaseException:
        if stage is not None:
            stage.abandon()
        raise


def _refuse_newer_order(common_strategy: object, function: str) -> None:
    if isinstance(common_strategy, int):
        raise CheckpointError(
            f"The fourth argument of {function} is common_strategy, as in Megatron 0.8 and 0.12, but "
            f"{common_strategy!r} was passed. Newer Megatron has validate_access_integrity there. "
            "Pass that argument, and all that follow it, by keyword."
        )


def _without_process_group(content_metadata: Any) -> Any:
    """Megatron's trainers keep a process group in this dict, and its ``save`` takes that out."""
    if not isinstance(content_metadata, dict) or "dp_cp_group" not in content_metadata:
        return content_metadata
    return {key: value for key, value in content_metadata.items() if key != "dp_cp_group"}


def _commit(stage: Stage, with_digests: bool) -> None:
    if with_digests:
        with stage.team.together():
            integrity.write_digests(stage)
    stage.commit()


def _strategy(choice: Any, action: StrategyAction, kind: type) -> Any:
    choice = adopt_strategy(choice)
    if isinstance(choice, kind):
        return choice
    if not isinstance(choice, tuple | list) or len(choice) != 2:
        raise CheckpointError(f"Expected a {kind.__name__} or a (backend, version) pair, found {choice!r}.")
    return get_default_strategy(action, *choice)


def _divide(shards: dict[Path, Any], sharded_strategy: Any) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """What the sharded strategy takes, and the objects that it leaves to the common one."""
    if sharded_strategy.can_handle_sharded_objects:
        return shards, {}
    objects = {path: shard for path, shard in shards.items() if isinstance(shard, ShardedObject)}
    return {path: shard for path, shard in shards.items() if path not in objects}, objects


def _commit_after(request: AsyncRequest, stage: Stage, commit: Callable[[], None]) -> AsyncRequest:
    """Extend a strategy's request so that it also commits the checkpoint, or removes the staged files if it fails.

    The commit runs in the background too, unless the strategy has finalize functions, which must come before it.
    """
    stage.team = stage.team.for_background()

    def forget() -> None:
        stage.abandon()
        warn(f"The asynchronous save to {stage.target} was never scheduled, so nothing was saved.")

    def write() -> None:
        if not never_run.detach():
            raise CheckpointError("This request has been run already.")
        try:
            with stage.team.together():
                if request.async_fn is not None:
                    request.async_fn(*request.async_fn_args)
            if not request.finalize_fns:
                commit()
        except BaseException:
            stage.abandon()
            raise

    def commit_late() -> None:
        stage.team = Team.current()
        commit()

    def write_if_skipped() -> None:
        if never_run.alive:
            wait_for_background()
            write()
            warn(
                f"Training waited for the save to {stage.target}, because its queue runs saves in another process. "
                "Schedule it on Shardbook's AsyncCallsQueue to have it written in the background."
            )

    never_run = weakref.finalize(write, forget)
    last_steps = [*request.finalize_fns, commit_late] if request.finalize_fns else []
    return AsyncRequest(_InThisProcess(write), (), [write_if_skipped, *last_steps])


class _InThisProcess:
    """A function that runs only in this process. The workers of Megatron's queue cannot reach the other ranks."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._pid = function, os.getpid()

    def __call__(self) -> None:
        if os.getpid() == self._pid:
            self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (tuple,)


@without_collections()
def load(
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: PathLike,
    sharded_strategy: LoadShardedStrategy | Backend | None = None,
    common_strategy: LoadCommonStrategy | Backend | None = None,
    validate_access_integrity: bool = True,
    strict: str | StrictHandling = StrictHandling.ASSUME_OK_UNEXPECTED,
    *,
    verify_integrity: bool = True,
    process_group: Any = None,
) -> Any:
    """Load the shards that a sharded state dict describes, from any layout. Collective.

    1. Pick the strategies from ``metadata.json``, and read the common state.
    2. Build the factories, and compare the keys with the stored ones as `strict` says.
    3. Check that the main replicas cover each tensor exactly once.
    4. Read each shard from the chunks that it overlaps, and check their CRCs.
    5. Merge the factories, and put shards and local objects into the common state.

    Shards are filled in place, so after a failed CRC check their content is undefined. For a tensor subclass with
    its own storage, such as an FP8 parameter, the result has the stored values as an ordinary tensor on the CPU.

    Args:
        sharded_state_dict: What this rank wants. Leaves that are not wrapped, and are not DTensors, are ignored.
        checkpoint_dir: A Megatron distributed checkpoint, or a plain PyTorch one.
        sharded_strategy: A strategy, or ``(backend, version)``. By default, the one that the checkpoint names.
        common_strategy: Likewise.
        validate_access_integrity: Whether to do step 3. Switch it off to read only part of a tensor.
        strict: A :class:`~shardbook.dist_checkpointing.validation.StrictHandling`, or its value.
        verify_integrity: Whether to check CRCs, and the index's SHA-256 if the checkpoint has an ``integrity.json``.
        process_group: The ranks that make this call, and together ask for whole tensors. By default, all.

    Returns:
        The state dict or, if `strict` starts with ``return``, ``(state_dict, missing_keys, unexpected_keys)``.
    """
    team = Team.current(process_group)
    with team.together(), unchanged(Job.of(checkpoint_dir).location) as location:
        _refuse_newer_order(common_strategy, "load")
        strict = validation.parse_strict_flag(strict)
        validation.require_one_version(location, team)
        job, sharded, common = _open(checkpoint_dir, sharded_strategy, common_strategy, verify_integrity)
        job.process_group = process_group
        if verify_integrity and team.leads:
            integrity.check_index(job.location)
        common_state = common.load_common(job.folder)
        parts = Parts(sharded_state_dict, team)
        wanted, missing, unexpected = parts.shards, set[str](), set[str]()
        if strict is not StrictHandling.ASSUME_OK_UNEXPECTED:
            stored = {shard.key for shard in nested_values(_list_shards(job, sharded, common))}
            keys = {shard.key for shard in wanted.values()}
            missing, unexpected = validation.compare_keys(strict, keys, stored, team)
            wanted = {path: shard for path, shard in wanted.items() if shard.key not in unexpected}
        if validate_access_integrity:
            validation.validate_access(wanted.values(), team)
            job.covered = True

        shards, objects = _divide(wanted, sharded)
        with team.together():
            loaded = leaves_at(common.load_sharded_objects(nest(objects), job.folder), objects) if objects else {}
        loaded |= leaves_at(sharded.load(nest(shards), job.folder), shards)
        values = [common_state, *(loaded[path] for path, shard in wanted.items() if isinstance(shard, ShardedObject))]
        state_dict = parts.assemble(common_state, loaded)
    _warn_of_placeholders(values)
    if parts.unfilled:
        warn(
            f"The tensor subclasses in the factories {some(parts.unfilled)} may not have been filled, since merge_fn "
            "does not return one tensor of their shape. Copy the returned values into them."
        )
    return (state_dict, missing, unexpected) if strict.value.startswith("return") else state_dict


def _warn_of_placeholders(value: Any) -> None:
    if names := foreign_names(value):
        warn(
            f"The checkpoint holds objects of {some(names, 10)}, which came back as inert placeholders. "
            "To get the real ones, pass their classes to torch.serialization.add_safe_globals before loading."
        )


@contextlib.contextmanager
def _reading(checkpoint_dir: PathLike, sharded: Any = None, common: Any = None) -> Iterator[tuple[Job, Any, Any]]:
    with unchanged(Job.of(checkpoint_dir).location):
        yield _open(checkpoint_dir, sharded, common)


def _open(
    checkpoint_dir: PathLike, sharded: Any = None, common: Any = None, verify: bool = True
) -> tuple[Job, Any, Any]:
    """A checkpoint, and strategies that can read it."""
    job = Job(Job.of(checkpoint_dir).location, verify=verify)
    if not job.location.exists():
        raise CheckpointError(f"{job.location} does not exist.")
    config = maybe_load_config(job.location)
    if config is None and torch_dist.detect(job.location):
        job.shards(torch_dist.TorchDistShards)  # plain DCP has no metadata.json; this raises if it should have one
        config = CheckpointingConfig("torch_dist")
    if config is None and (found := zarr.detect(job.location)):
        raise DamagedCheckpointError(found.reason)
    if config is None:
        raise CheckpointError(
            f"{job.location} is not a distributed checkpoint: it has no {MARKER}. `shardbook inspect` says what it is."
        )
    strategies = []
    for choice, action, stored in (
        (sharded, StrategyAction.LOAD_SHARDED, (config.sharded_backend, config.sharded_backend_version)),
        (common, StrategyAction.LOAD_COMMON, (config.common_backend, config.common_backend_version)),
    ):
        kind = LoadShardedStrategy if action is StrategyAction.LOAD_SHARDED else LoadCommonStrategy
        strategy = _strategy(choice or stored, action, kind)
        strategy.check_backend_compatibility(stored[0])
        strategy.check_version_compatibility(stored[1])
        strategies.append(strategy)
    return job, strategies[0], strategies[1]


def _list_shards(job: Job, sharded: Any, common: Any) -> ShardedStateDict:
    objects = {} if sharded.can_handle_sharded_objects else common.load_sharded_metadata(job.folder)
    return sharded.load_sharded_metadata(job.folder) | objects


def load_common_state_dict(checkpoint_dir: PathLike) -> StateDict:
    """The state that is not sharded, such as the arguments and the step. Not collective."""
    with _reading(checkpoint_dir) as (job, _, common):
        state = common.load_common(job.folder)
    _warn_of_placeholders(state)
    return state


def load_content_metadata(
    checkpoint_dir: PathLike | None = None, *, preloaded_state_dict: StateDict | None = None
) -> dict[str, Any] | None:
    """What was given to :func:`save` as `content_metadata`, or None. Not collective."""
    if preloaded_state_dict is None:
        with _reading(checkpoint_dir or "") as (job, _, common):
            preloaded_state_dict = common.load_common(job.folder)
    return preloaded_state_dict.get("content_metadata")


def load_tensors_metadata(
    checkpoint_dir: PathLike, sharded_strategy: LoadShardedStrategy | None = None
) -> ShardedStateDict:
    """By checkpoint key, a :class:`ShardedTensor` with no data that spans each stored tensor. Not collective."""
    with _reading(checkpoint_dir, sharded_strategy) as (job, sharded, _):
        return sharded.load_tensors_metadata(job.folder)


def load_sharded_metadata(
    checkpoint_dir: PathLike,
    sharded_strategy: LoadShardedStrategy | None = None,
    common_strategy: LoadCommonStrategy | None = None,
) -> ShardedStateDict:
    """As :func:`load_tensors_metadata`, with an empty :class:`ShardedObject` for each stored one. Not collective."""
    with _reading(checkpoint_dir, sharded_strategy, common_strategy) as opened:
        return _list_shards(*opened)


def load_plain_tensors(checkpoint_dir: PathLike) -> StateDict:
    """Every tensor whole, by checkpoint key, beside the common state. Collective."""
    with Team.current().together(), unchanged(Job.of(checkpoint_dir).location):
        return load(load_tensors_metadata(checkpoint_dir), checkpoint_dir, validate_access_integrity=False)


def get_default_save_sharded_strategy(backend: str = "torch_dist", version: int = 1) -> SaveShardedStrategy:
    """The strategy that :func:`save` uses for a backend, for a wrapper to wrap."""
    return get_default_strategy(StrategyAction.SAVE_SHARDED, backend, version)


def get_default_save_common_strategy(backend: str = "torch", version: int = 1) -> SaveCommonStrategy:
    """The strategy that :func:`save` uses for the common state."""
    return get_default_strategy(StrategyAction.SAVE_COMMON, backend, version)


def get_default_load_sharded_strategy(checkpoint_dir: PathLike | None = None) -> LoadShardedStrategy:
    """The strategy that :func:`load` uses for a checkpoint, or else for ``torch_dist``, for a wrapper to wrap."""
    if checkpoint_dir is None:
        return get_default_strategy(StrategyAction.LOAD_SHARDED, "torch_dist", 1)
    return _open(checkpoint_dir)[1]
