"""Open, check, convert and reshard the checkpoints of large models, on any CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from shardbook.errors import CheckpointError

if TYPE_CHECKING:
    from shardbook.launcher.devices import device
    from shardbook.launcher.launch import launch
    from shardbook.models.opening import open
    from shardbook.tools.average.averaging import average
    from shardbook.tools.convert.cache import default_checkpoint_dir
    from shardbook.tools.convert.conversion import convert
    from shardbook.tools.diff import diff
    from shardbook.tools.inspect import inspect
    from shardbook.tools.join import join
    from shardbook.tools.quantize.perplexity import perplexity
    from shardbook.tools.quantize.quantization import quantize
    from shardbook.tools.runs.latest import latest
    from shardbook.tools.runs.pruning import prune
    from shardbook.tools.verify.verification import verify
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
    "average": "tools.average.averaging",
    "convert": "tools.convert.conversion",
    "default_checkpoint_dir": "tools.convert.cache",
    "device": "launcher.devices",
    "diff": "tools.diff",
    "inspect": "tools.inspect",
    "join": "tools.join",
    "latest": "tools.runs.latest",
    "launch": "launcher.launch",
    "open": "models.opening",
    "perplexity": "tools.quantize.perplexity",
    "prune": "tools.runs.pruning",
    "quantize": "tools.quantize.quantization",
    "verify": "tools.verify.verification",
}


def __getattr__(name: str) -> Any:
    if name == "dist_checkpointing":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "dist_checkpointing"]
