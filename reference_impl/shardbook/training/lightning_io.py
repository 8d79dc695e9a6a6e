"""Make a Lightning ``Trainer`` save distributed checkpoints, and resume from them on any number of ranks."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import fsspec
import torch

from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.dist_checkpointing.optimizer import make_sharded_optimizer_tensor
from shardbook.dist_checkpointing.serialization import get_default_save_sharded_strategy
from shardbook.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from shardbook.errors import CheckpointError
from shardbook.formats import registry
from shardbook.formats.lightning import moments
from shardbook.formats.torchfile import state_dicts
from shardbook.storage import replacing
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import locate
from shardbook.storage.reading import unchanged
from shardbook.team import Team

try:
    from lightning.pytorch import LightningModule
    from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("The plug-in needs Lightning. Run: pip install lightning") from error

__all__ = ["DistributedCheckpointIO", "DistributedCheckpointStrategy"]

_Path = str | os.PathLike[str]
_OPTIMIZERS = "optimizer_states"


class DistributedCheckpointIO(CheckpointIO):
    """Saves each checkpoint as a ``torch_dist`` folder, and loads those as well as ordinary ``.ckpt`` files.

    On one device, pass it to the trainer's ``plugins``. On several, use :class:`DistributedCheckpointStrategy`.

    Weights are taken to be the same on every rank. A module whose weights are split has a method
    ``sharded_state_dict()`` that gives a ``ShardedTensor`` for each of those, under its name in ``state_dict()``.
    """

    def __init__(self) -> None:
        self._module: LightningModule | None = None

    def _sharded_weights(self) -> Mapping[str, Any]:
        return getattr(self._module, "sharded_state_dict", dict)()

    def _parameter_names(self) -> list[list[str | None]] | None:
        """For each optimizer, the names of the parameters that it numbers."""
        if self._module is None:
            return None
        names = {id(parameter): name for name, parameter in self._module.named_parameters()}
        return [
            [names.get(id(parameter)) for group in optimizer.param_groups for parameter in group["params"]]
            for optimizer in self._module.trainer.optimizers
        ]

    def save_checkpoint(self, checkpoint: dict[str, Any], path: _Path, storage_options: Any = None) -> None:
        """Write the weights and moments as shards, and all else as common state. Collective."""
        team = Team.current()
        if team.size > 1 and self._module is None:
            raise CheckpointError(
                "Every rank must take part in saving, but Lightning's strategies save on rank 0 alone. "
                "Use Trainer(strategy=DistributedCheckpointStrategy())."
            )
        with team.together():
            state_dict, sharded = checkpoint["state_dict"], self._sharded_weights()
            tensors = {name: value for name, value in state_dict.items() if _is_weight(name, value)}
            common = {**checkpoint, **state_dicts.module_versions(state_dict)}
            common["state_dict"] = {name: value for name, value in state_dict.items() if name not in tensors}
            if _OPTIMIZERS in checkpoint:
                common[_OPTIMIZERS], named = moments.take_out(checkpoint[_OPTIMIZERS], tensors, self._parameter_names())
                tensors |= named
            if self._module is not None and not team.leads:
                # Buffers such as running means differ between ranks. Lightning keeps rank 0's.
                for name, _ in self._module.named_buffers(remove_duplicate=False):
                    if name not in sharded:
                        tensors.pop(name, None)
            shards = {
                name: _like_its_weight(name, tensor, sharded)
                or ShardedTensor.from_rank_offsets(name, tensor, replica_id=team.rank)
                for name, tensor in tensors.items()
            }
        strategy = FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy())
        dist_checkpointing.save(
            {**common, "shards": shards},
            path,
            strategy,
            overwrite=True,
            # Lightning means to keep rank 0's timers and metrics, so only the module's own state is compared.
            preprocess_common_before_consistancy_check=lambda state: {"state_dict": state["state_dict"]},
        )

    def load_checkpoint(self, path: _Path, map_location: Any = None, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        """Read this rank's part of the checkpoint onto the CPU. Collective."""
        if locate(path).is_file():
            return TorchCheckpointIO().load_checkpoint(os.fspath(path), **options)
        with Team.current().together(), unchanged(locate(path)):
            wanted = self._wanted(dist_checkpointing.load_tensors_metadata(path))
            checkpoint = dist_checkpointing.load({"shards": wanted}, path, validate_access_integrity=False)
        tensors = checkpoint.pop("shards", {})
        weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(moments.PREFIX)}
        checkpoint["state_dict"] = state_dicts.as_state_dict(weights | checkpoint.get("state_dict", {}), checkpoint)
        if _OPTIMIZERS in checkpoint:
            checkpoint[_OPTIMIZERS] = moments.put_back(checkpoint[_OPTIMIZERS], tensors.__getitem__)
        return dict(checkpoint)

    def _wanted(self, stored: Mapping[str, ShardedTensor]) -> dict[str, Any]:
        """This rank's shard of what the module splits, and the whole of every other stored tensor."""
        sharded, wanted = self._sharded_weights(), {}
        kinds = {key.removesuffix(moments.owner(key)) for key in stored if key.startswith(moments.PREFIX)}
        for name, weight in sharded.items():
            for prefix in ("", *kinds):
                if (key := prefix + weight.key) in stored:
                    wanted[prefix + name] = replace(weight, key=key, data=None, dtype=stored[key].dtype)
        taken = {shard.key for shard in wanted.values()}
        return wanted | {key: whole for key, whole in stored.items() if key not in taken}

    def remove_checkpoint(self, path: _Path) -> None:
        """Delete a checkpoint. Other files in its folder stay."""
        location = locate(path)
        if isinstance(location, LocalLocation):
            replacing.remove(location.path, lambda: registry.own_files(location))
            return
        store, root = fsspec.url_to_fs(os.fspath(path))
        # The marker is first, so a half-deleted checkpoint is not taken for whole.
        for doomed in [root] if location.is_file() else [f"{root}/{name}" for name in registry.own_files(location)]:
            store.rm(doomed)


def _is_weight(name: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not name.endswith("_extra_state")


def _like_its_weight(name: str, tensor: torch.Tensor, sharded: Mapping[str, Any]) -> Any:
    """A weight or one of its moments, wrapped as the module wraps that weight, or None if it does not."""
    if name in sharded:
        return replace(sharded[name], data=tensor)
    if name.startswith(moments.PREFIX) and (owner := moments.owner(name)) in sharded:
        return make_sharded_optimizer_tensor(sharded[owner], tensor, name.removesuffix(f".{owner}"))
    return None


class DistributedCheckpointStrategy(DDPStrategy):
    """Lightning's ``DDPStrategy``, with every rank saving its share through :class:`DistributedCheckpointIO`."""

    def __init__(self, **options: Any) -> None:
        self._io = DistributedCheckpointIO()
        super().__init__(checkpoint_io=self._io, **options)

    def connect(self, model: LightningModule) -> None:
        """Let the plug-in ask the module how it is split."""
        super().connect(model)
        self._io._module = model

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _Path, storage_options: Any = None) -> None:
        """Save on all ranks, where Lightning's own strategies save on rank 0."""
        self._io.save_checkpoint(checkpoint, filepath, storage_options)
