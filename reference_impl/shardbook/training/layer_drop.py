"""Progressive layer dropping (Zhang and He, 2020), with the interface that DeepSpeed 0.15 had."""

import hashlib
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from shardbook.errors import CheckpointError
from shardbook.storage.location import locate

_CONFIG_BLOCK = "progressive_layer_drop"
_CONFIG_DEFAULTS = {"enabled": False, "theta": 1.0, "gamma": 0.001}


class ProgressiveLayerDrop:
    """Decides which blocks run at each training step.

    At step ``t``, block ``i`` of ``L`` runs with probability ``1 - i / L * (1 - theta(t))``, where
    ``theta(t) = (1 - theta) * exp(-gamma * t) + theta`` falls from 1 towards ``theta``.

    A draw is a hash of ``seed``, the step and the block's number. So ranks with the same seed agree without
    communicating, a recomputed forward pass repeats its draws, and no random generator has to be saved.
    """

    def __init__(self, theta: float = 0.5, gamma: float = 0.001, seed: int = 0) -> None:
        self.load_state_dict({"theta": theta, "gamma": gamma, "seed": seed, "step": 0, "micro_batch": 0})

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | str | os.PathLike[str], seed: int = 0) -> Self:
        """Read the ``progressive_layer_drop`` block of a DeepSpeed configuration, given as a dict or a JSON file.

        The defaults are DeepSpeed's. When the block is absent or not enabled, the schedule drops nothing.
        """
        if not isinstance(config, Mapping):
            config = locate(config).file().read_json()
        if misplaced := sorted(config.keys() & _CONFIG_DEFAULTS.keys()):
            raise CheckpointError(f'{misplaced} belong inside the block: write {{"{_CONFIG_BLOCK}": {{...}}}}.')
        block = config.get(_CONFIG_BLOCK, {})
        if not isinstance(block, Mapping) or block.keys() - _CONFIG_DEFAULTS.keys():
            raise CheckpointError(f"{_CONFIG_BLOCK} takes the keys enabled, theta and gamma; found {block!r:.200}.")
        settings = {**_CONFIG_DEFAULTS, **block}
        if settings["enabled"] not in (True, False):
            raise CheckpointError(f"enabled must be true or false, without quotes; found {settings['enabled']!r:.200}.")
        return cls(settings["theta"] if settings["enabled"] else 1.0, settings["gamma"], seed)

    def update_state(self, global_step: int, micro_batch: int = 0) -> None:
        """Move to a step. All forward passes share its draws, unless each is given its own ``micro_batch``."""
        if global_step < 0:
            raise CheckpointError(f"The step cannot be negative; found {global_step}.")
        self.step, self.micro_batch = int(global_step), int(micro_batch)

    def get_theta(self) -> float:
        """Return theta at the current step."""
        return (1 - self.theta) * math.exp(-self.gamma * self.step) + self.theta

    def get_state(self) -> dict[str, Any]:
        """Return the keywords that DeepSpeed's engine passed to the model's ``forward``."""
        return {"progressive_layer_drop": True, "pld_theta": self.get_theta()}

    def keep_probability(self, layer: int, num_layers: int) -> float:
        """Return the chance that block ``layer``, counted from 0, runs at the current step."""
        return 1 - layer / num_layers * (1 - self.get_theta())

    def keeps(self, layer: int, num_layers: int) -> bool:
        """Say whether block ``layer`` runs at the current step."""
        digest = hashlib.sha256(f"{self.seed} {self.step} {self.micro_batch} {layer}".encode()).digest()
        return int.from_bytes(digest[:6], "big") / 2**48 < self.keep_probability(layer, num_layers)

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resumed run needs, as plain numbers."""
        return {name: getattr(self, name) for name in ("theta", "gamma", "seed", "step", "micro_batch")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from :meth:`state_dict`."""
        for name, most, meaning in (("theta", 1, "from 0 to 1"), ("gamma", sys.float_info.max, "of 0 or more")):
            value = state[name]
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
                raise CheckpointError(f"{name} must be a number {meaning}; found {value!r:.200}.")
        self.theta: float = state["theta"]
        self.gamma: float = state["gamma"]
        self.seed: int = state["seed"]
        self.update_state(state["step"], state["micro_batch"])


def make_droppable(
    blocks: Iterable[nn.Module],
    schedule: ProgressiveLayerDrop,
    branches: Sequence[str] = (),
    first_layer: int = 0,
    num_layers: int | None = None,
) -> None:
    """Make a stack of pre-LN blocks follow ``schedule`` in training mode, in place.

    The model's own loop, its parameters' names and its state dict stay as they are. Each block must take the hidden
    states as its first argument and return the new ones. In evaluation mode every block runs, unscaled.

    Args:
        blocks: The blocks, in order.
        schedule: Decides which of them run.
        branches: The submodules of a block whose outputs are added to the residual stream. Each output is divided
            by the block's keep probability, as in the paper. With none named, the block's whole update is.
        first_layer: On a pipeline stage, the global number of its first block.
        num_layers: On a pipeline stage, the depth of the whole model.
    """
    blocks = list(blocks)
    num_layers = len(blocks) if num_layers is None else num_layers
    if not 0 <= first_layer <= num_layers - len(blocks):
        raise CheckpointError(f"{len(blocks)} blocks from number {first_layer} on exceed num_layers={num_layers}.")
    if len(set(blocks)) < len(blocks):
        raise CheckpointError("A block appears more than once; wrap each use of it in a module of its own.")
    for block in blocks:
        if not getattr(block, "norm_first", True):
            raise CheckpointError("Dropping a post-LN block would drop its normalisation too; use norm_first=True.")
        if isinstance(block.forward, _DroppableForward):
            raise CheckpointError("These blocks are droppable already; change their schedule with load_state_dict.")
        submodules = [name for name, _ in block.named_modules() if name]
        if unknown := [name for name in branches if name not in submodules]:
            raise CheckpointError(f"{type(block).__name__} has no branch {unknown[0]!r}; choose from {submodules}.")
    for layer, block in enumerate(blocks, first_layer):
        block.forward = _DroppableForward(block, schedule, branches, layer, num_layers)


class _DroppableForward:
    """Stands in for one block's ``forward``."""

    def __init__(
        self, block: nn.Module, schedule: ProgressiveLayerDrop, branches: Sequence[str], layer: int, num_layers: int
    ) -> None:
        self.block, self.schedule, self.place = block, schedule, (layer, num_layers)
        self.run_block = block.forward
        self.scales_branches = bool(branches)
        for name in branches:
            block.get_submodule(name).register_forward_hook(self.scale_branch)

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.block.training:
            return self.run_block(hidden, *args, **kwargs)
        if not self.schedule.keeps(*self.place):
            return hidden
        output = self.run_block(hidden, *args, **kwargs)
        if not isinstance(output, Tensor):
            raise CheckpointError(
                f"{type(self.block).__name__} returns a {type(output).__name__}, which a dropped block cannot imitate; "
                "wrap it in a module that returns the hidden states alone."
            )
        probability = self.schedule.keep_probability(*self.place)
        return output if self.scales_branches or probability == 1 else hidden + (output - hidden) / probability

    def scale_branch(self, branch: nn.Module, inputs: Any, output: Any) -> Any:
        if not self.block.training:
            return output
        probability = self.schedule.keep_probability(*self.place)
        if isinstance(output, tuple):  # attention modules also return their weights
            return (output[0] / probability, *output[1:])
        return output / probability
