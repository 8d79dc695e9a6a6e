"""Hold a checkpoint's weights against its config, where a family's table says what they should be."""

import warnings
from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.models import hf_names, keys, quantized, vocabulary
from shardbook.models.dialects import hf, megatron
from shardbook.models.hf_config import choose_family, find_family
from shardbook.models.known_settings import changes_in
from shardbook.models.model import Request
from shardbook.models.optimizer import without_optimizer
from shardbook.models.weights import MismatchError, to_hf


def mismatch(checkpoint: Checkpoint) -> MismatchError | None:
    """How the names and shapes differ from those that the config describes. None if they do not, or none can tell."""
    source, family = replace(without_optimizer(checkpoint), artifacts={}), find_family(checkpoint.config)
    is_plain = family and source.config.get("architectures") == [family.architecture]  # it has no other head
    try:
        with warnings.catch_warnings(action="ignore", category=CheckpointWarning):
            if keys.is_gpt(source.tensors):
                model = megatron.decode(source, Request())
                if not (model.record and changes_in(model.record)):
                    weights = vocabulary.cropped(model.weights, model.settings["vocab_size"], Request().ledger)
                    to_hf(choose_family(model.settings, family), model.settings, weights)
            elif source.dialect is Dialect.HF and hf_names.has_wrappers(source.tensors):
                return MismatchError(
                    "The names of the weights include a wrapper's, such as `module.` or `_orig_mod.`, so transformers "
                    "will not find them. `shardbook convert --to hf` removes it."
                )
            elif source.dialect is Dialect.HF and is_plain and not quantized.quantized_names(source):
                hf.decode(source, Request())
    except MismatchError as error:
        return error
    except CheckpointError:
        pass  # no table describes it, or it is damaged in a way that the other checks report
    return None
