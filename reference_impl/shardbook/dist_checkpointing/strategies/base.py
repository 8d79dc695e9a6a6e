"""The four kinds of strategy: save and load, for sharded and for common data."""

import enum
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from shardbook.dist_checkpointing.mapping import ShardedStateDict, StateDict
from shardbook.dist_checkpointing.strategies.async_utils import AsyncRequest
from shardbook.errors import CheckpointError


class StrategyAction(enum.Enum):
    """The kinds of strategy."""

    LOAD_COMMON = "load_common"
    LOAD_SHARDED = "load_sharded"
    SAVE_COMMON = "save_common"
    SAVE_SHARDED = "save_sharded"


_defaults: dict[tuple[StrategyAction, str, int], Any] = {}


def register_default_strategy(action: StrategyAction, backend: str, version: int, strategy: Any) -> None:
    """Make `strategy` the one that ``(backend, version)`` picks, whether from a caller or from ``metadata.json``."""
    _defaults[action, backend, version] = strategy


def get_default_strategy(action: StrategyAction, backend: str, version: int) -> Any:
    """The strategy registered for a backend."""
    if (action, backend, version) not in _defaults:
        known = ", ".join(repr(key[1:]) for key in _defaults if key[0] is action)
        raise CheckpointError(
            f"There is no {action.value} strategy for the backend {backend!r}, version {version!r}. Known: {known}."
        )
    return _defaults[action, backend, version]


class LoadStrategyBase:
    """What both kinds of load strategy share."""

    def check_backend_compatibility(self, loaded_backend: str) -> None:
        """Raise if the backend named in ``metadata.json`` is not one that this strategy reads."""

    def check_version_compatibility(self, loaded_version: int) -> None:
        """Raise if the version named in ``metadata.json`` is not one that this strategy reads."""

    @property
    def can_handle_sharded_objects(self) -> bool:
        """Whether this strategy reads sharded objects. If the sharded strategy does not, the common one must."""
        return False


class SaveStrategyBase:
    """What both kinds of save strategy share. `backend` and `version` go into ``metadata.json``."""

    def __init__(self, backend: str, version: int) -> None:
        self.backend, self.version = backend, version

    @property
    def can_handle_sharded_objects(self) -> bool:
        """Whether this strategy writes sharded objects. If the sharded strategy does not, the common one must."""
        return False

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.backend}, {self.version})"


class LoadCommonStrategy(LoadStrategyBase, ABC):
    """Reads the state that is not sharded."""

    @abstractmethod
    def load_common(self, checkpoint_dir: Path) -> StateDict:
        """The common state."""

    def load_sharded_objects(self, sharded_objects_state_dict: ShardedStateDict, checkpoint_dir: Path) -> StateDict:
        """The same tree, with each sharded object's value in its place."""
        raise CheckpointError(f"Neither {type(self).__name__} nor the sharded strategy reads sharded objects.")

    def load_sharded_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        """An empty sharded object for each one that this strategy could read."""
        return {}


class LoadShardedStrategy(LoadStrategyBase, ABC):
    """Reads sharded tensors."""

    @abstractmethod
    def load(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> StateDict:
        """The same tree, with each shard's tensor in its place. Called on every rank."""

    def load_tensors_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        """By key, a sharded tensor with no data that spans each stored tensor."""
        raise CheckpointError(f"{type(self).__name__} cannot list tensors: it has no load_tensors_metadata.")

    def load_sharded_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        """As :meth:`load_tensors_metadata`, and the sharded objects too if this strategy reads them."""
        return self.load_tensors_metadata(checkpoint_dir)


class SaveCommonStrategy(SaveStrategyBase, ABC):
    """Writes the state that is not sharded."""

    @abstractmethod
    def save_common(self, common_state_dict: StateDict, checkpoint_dir: Path) -> None:
        """Write the common state. Called on every rank, of which one should write."""

    def save_sharded_objects(self, sharded_objects_state_dict: ShardedStateDict, checkpoint_dir: Path) -> None:
        """Write this rank's sharded objects."""
        raise CheckpointError(f"Neither {type(self).__name__} nor the sharded strategy writes sharded objects.")


class SaveShardedStrategy(SaveStrategyBase, ABC):
    """Writes sharded tensors."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Megatron 0.19's save puts its own strategy in the place of any other, and says nothing. All that it does
        # with ours is an isinstance check, which ends up here.
        if sys._getframe(1).f_globals.get("__name__") == "megatron.core.dist_checkpointing.serialization":
            raise CheckpointError(
                f"Megatron's save was given Shardbook's {type(self).__name__}, which it would ignore. Call "
                "shardbook.dist_checkpointing.save, or shardbook.training.megatron_io.install() before pretrain()."
            )
        return type(self)

    @abstractmethod
    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> None:
        """Write this rank's main replicas. Called on every rank, with a staging folder that is committed after."""


class AsyncSaveShardedStrategy(SaveShardedStrategy):
    """A save strategy that can finish in the background."""

    @abstractmethod
    def async_save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> AsyncRequest:
        """Take a snapshot, and return the request that writes it."""

    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> None:
        self.async_save(sharded_state_dict, checkpoint_dir).execute_sync()
