"""Ask transformers which weights a config needs, for an architecture that has no table."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardbook.geometry import Shape

_MOST_LAYERS = 1000


class Expected(NamedTuple):
    """The weights of one transformers class, under one of the sets of names that it loads."""

    model: str
    shapes: dict[str, Shape]
    #: Each weight that is tied to another, and that other.
    tied: dict[str, str]
    #: For a model without its head, the prefix that a model with a head gives it.
    base_prefix: str | None


def expected_weights(config: Mapping[str, Any]) -> list[Expected]:
    """Build the model with no memory behind its weights. Nothing, if that fails. No code from a checkpoint runs."""
    # These fields could make transformers fetch a kernel or another model.
    config = {name: value for name, value in config.items() if not re.search("implementation|backbone", name)}
    layers = [value for name, value in config.items() if re.fullmatch(r"\w*layers?", name) and type(value) is int]
    found: list[Expected] = []
    # transformers raises errors of many types for a config that it does not know or does not like.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.device("meta"):
        import transformers

        if max(layers, default=0) > _MOST_LAYERS:
            return []
        built = transformers.AutoConfig.for_model(**config)
        if named := config.get("architectures"):
            classes = [getattr(transformers, named[0])]
        else:
            mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING
            classes = [mapping[type(built)] for mapping in mappings if type(built) in mapping]
        for each in classes:
            if issubclass(each, transformers.PreTrainedModel):
                found += _weights_of(each(built), is_guess=not named)
    return found


def _weights_of(model: Any, is_guess: bool) -> list[Expected]:
    states = [model.state_dict(keep_vars=True)]
    with contextlib.suppress(ImportError):  # transformers 5 saves some weights under other names than it holds them by
        from transformers.core_model_loading import revert_weight_conversion

        states.append(revert_weight_conversion(model, dict(states[0])))
    base_prefix = f"{model.base_model_prefix}." if is_guess and model.base_model is model else None
    found = []
    for state in states:
        first: dict[int, str] = {}
        tied = {name: first[id(each)] for name, each in state.items() if first.setdefault(id(each), name) != name}
        shapes = {name: tuple(each.shape) for name, each in state.items()}
        found.append(Expected(type(model).__name__, shapes, tied, base_prefix))
    return found
