"""Open, check, convert and reshard the checkpoints of large models, on any CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from shardbook.errors import CheckpointError

if TYPE_CHECKING:
    from shardbook.formats.registry import open
    from shardbook.ranks.devices import device
    from shardbook.ranks.launcher import launch
    from shardbook.tools.average import average
    from shardbook.tools.convert import convert
    from shardbook.tools.diff import diff
    from shardbook.tools.inspect import inspect
    from shardbook.tools.join import join
    from shardbook.tools.locations import default_checkpoint_dir
    from shardbook.tools.perplexity import perplexity
    from shardbook.tools.pruning import prune
    from shardbook.tools.quantize import quantize
    from shardbook.tools.runs import latest
    from shardbook.tools.verify import verify
    from shardbook.training.layer_drop import ProgressiveLayerDrop

__all__ = [
    "CheckpointError",
    "ProgressiveLayerDrop",
    "average",
    "convert",
    "default_checkpoint_dir",
    "device",
    "diff",
    "inspect",
    "join",
    "latest",
    "launch",
    "open",
    "perplexity",
    "prune",
    "quantize",
    "verify",
]

# Imported on first use, so that `shardbook --help` does not wait for torch.
_HOMES = {
    "ProgressiveLayerDrop": "training.layer_drop",
    "average": "tools.average",
    "convert": "tools.convert",
    "default_checkpoint_dir": "tools.locations",
    "device": "ranks.devices",
    "diff": "tools.diff",
    "inspect": "tools.inspect",
    "join": "tools.join",
    "latest": "tools.runs",
    "launch": "ranks.launcher",
    "open": "formats.registry",
    "perplexity": "tools.perplexity",
    "prune": "tools.pruning",
    "quantize": "tools.quantize",
    "verify": "tools.verify",
}


def __getattr__(name: str) -> Any:
    if name == "dist_checkpointing":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "dist_checkpointing"]
