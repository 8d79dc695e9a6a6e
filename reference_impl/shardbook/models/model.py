"""What a conversion works with: the user's request, and a GPT in a form that belongs to no format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.formats.torchfile.state_dicts import MODULE_VERSIONS
from shardbook.models.keys import Tensors, is_gain, same_values
from shardbook.models.known_settings import KEPT_CONFIG
from shardbook.models.ledger import Ledger
from shardbook.models.optimizer import without_optimizer
from shardbook.models.record import Record
from shardbook.models.settings import Settings
from shardbook.models.tokenizer import Files
from shardbook.objects import Objects
from shardbook.storage.location import PathLike
from shardbook.tensors import Computed, LazyTensor

UNTIED = "The config ties the output layer to the embedding, but they differ, so both were kept."


@dataclass(frozen=True)
class Request:
    """The options of one conversion, and the ledger in which it keeps its account."""

    ledger: Ledger = field(default_factory=Ledger)
    config: dict[str, Any] = field(default_factory=dict)
    tokenizer: PathLike | None = None
    dtype: torch.dtype | None = None
    tp: int | None = None
    pp: int | None = None
    #: Whether a .nemo that stays a .nemo keeps weights that are not sharded as they are.
    keep_arrangement: bool = False
    #: Whether the result is for writing, and not just for another tool to compute with.
    is_written: bool = True
    #: The expert-parallel size that is to resume the optimizer state, if it is not the source's.
    ep: int | None = None

    def base_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The Hugging Face config that was given, or else that travels with the checkpoint."""
        return self.config if "model_type" in self.config else carried_config(checkpoint)


def carried_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The Hugging Face config that travels with the checkpoint, or an empty dict."""
    candidates = (checkpoint.config.get(KEPT_CONFIG), checkpoint.config)
    return next((each for each in candidates if isinstance(each, dict) and "model_type" in each), {})


@dataclass(frozen=True)
class Model:
    """A decoded GPT."""

    settings: Settings
    #: In the tables' spelling. The embedding may still be padded: ``settings["vocab_size"]`` rows are real.
    weights: Tensors
    tokenizer: Files
    #: The Hugging Face config that it came from or was given, or an empty dict.
    base: Mapping[str, Any]
    #: What a Megatron checkpoint said of itself.
    record: Record | None = None
    #: Transformer Engine's ``_extra_state`` entries, unread.
    extra_state: dict[str, Any] = field(default_factory=dict)


def weights_only(checkpoint: Checkpoint, target: str, ledger: Ledger, keep_extra_state: bool) -> Checkpoint:
    """Drop the training state. `common` is entered in the ledger but stays, since Megatron's arguments are in it."""
    checkpoint = without_optimizer(checkpoint, ledger, f"optimizer state, which {target} does not hold")
    entries = checkpoint.objects.entries
    kept = {name: each for name, each in entries.items() if keep_extra_state and "_extra_state" in name}
    state = [name for name in (*entries, *checkpoint.common) if name not in kept and name != MODULE_VERSIONS]
    ledger.drop(state, f"training state, which {target} does not hold")
    return replace(checkpoint, objects=Objects(kept))


def without_copy(
    tensors: Mapping[str, LazyTensor],
    name: str,
    original: str,
    ledger: Ledger,
    reason: str = "a copy of the tied embedding",
) -> Tensors:
    """The tensors less `name`, if it is among them and holds the same values as `original`."""
    kept = dict(tensors)
    if name in kept and same_values(kept[name], kept[original]):
        ledger.drop([name], reason)
        ledger.originals[kept.pop(name)] = original
    return kept


def with_gains_shifted(weights: Mapping[str, LazyTensor], shift: int, dtype: torch.dtype | None = None) -> Tensors:
    """Add `shift` to the gain of each norm. A zero-centred norm stores its gain minus one."""

    def shifted(gain: LazyTensor) -> LazyTensor:
        gain = gain.to(dtype or gain.dtype)
        return Computed(gain.shape, gain.dtype, lambda box: gain.read_box(box) + shift, [gain])

    return {name: shifted(each) if shift and is_gain(name) else each for name, each in weights.items()}
