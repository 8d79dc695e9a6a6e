"""Hold a checkpoint's weights against its config, where a family's table or transformers says what they should be."""

import warnings
from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, CheckpointWarning, some
from shardbook.models import adapters, hf_names, keys, vocabulary
from shardbook.models.dialects import megatron
from shardbook.models.hf_config import choose_family, find_family
from shardbook.models.known_settings import changes_in
from shardbook.models.ledger import Ledger
from shardbook.models.model import Request
from shardbook.models.optimizer import without_optimizer
from shardbook.models.weights import MismatchError, SurplusError, to_hf


def mismatch(checkpoint: Checkpoint) -> MismatchError | None:
    """How the names and shapes differ from those that the config describes. None if they do not, or none can tell."""
    source = replace(without_optimizer(checkpoint), artifacts={})
    try:
        with warnings.catch_warnings(action="ignore", category=CheckpointWarning):
            if adapters.is_adapter(source):
                adapters.decode(source, Ledger())
            elif keys.is_gpt(source.tensors):
                model = megatron.decode(source, Request())
                if not (model.record and changes_in(model.record)):
                    weights = vocabulary.cropped(model.weights, model.settings["vocab_size"], Ledger())
                    to_hf(choose_family(model.settings, model.base, model.record), model.settings, weights)
            elif source.dialect is Dialect.HF:
                return _in_hf_folder(source)
    except MismatchError as error:
        return error
    except CheckpointError:
        pass  # no table describes it, or it is damaged in a way that the other checks report
    return None


def _in_hf_folder(source: Checkpoint) -> MismatchError | None:
    if hf_names.is_wrapped(source):
        return MismatchError(
            "The names of the weights include those of a wrapper, such as `module.` or `_orig_mod.`, so transformers "
            "will not find them. `shardbook convert --to hf` removes them."
        )
    try:
        _, beside = hf_names.checked(source, Ledger())
    except MismatchError as error:
        # As it loads some architectures, transformers renames weights that an earlier version saved.
        may_be_renamed = not find_family(source.config) and error.has_unknown_names
        return SurplusError(str(error)) if may_be_renamed else error
    return SurplusError(f"The config has no place for {some(beside)}.") if beside else None
