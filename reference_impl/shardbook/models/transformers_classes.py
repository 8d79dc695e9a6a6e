"""Ask transformers which weights a config needs, for an architecture that has no table."""

import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardbook.geometry import Shape

_MOST_LAYERS = 1000
#: Buffers that earlier versions of transformers saved. And a base model may lack its pooler.
_FORMER_BUFFERS = r"\.(inv_freq|position_ids|masked_bias)$|\.(attn|attention)\.bias$|(^|\.)pooler\."


class Expected(NamedTuple):
    """The weights of one transformers class, under one of the sets of names that it loads."""

    model: str
    shapes: dict[str, Shape]
    #: Each weight that is tied to another, and that other.
    tied: dict[str, str]
    #: For a model without its head, the prefix that a model with a head gives it.
    base_prefix: str | None
    #: A regular expression for the names that transformers passes over, whether they are surplus or missing.
    ignored: str
    #: For each weight that the class holds under another name than it has here, that name and the one here.
    renamed: dict[str, str]
    #: The weights of ``Conv1D`` layers, which are stored as [in, out].
    transposed: set[str]

    def may_lack(self, name: str) -> bool:
        return name in self.tied or bool(re.search(self.ignored, name))


def expected_weights(config: Mapping[str, Any]) -> list[Expected]:
    """Build the model with no memory behind its weights. Nothing, if that fails. No code from a checkpoint runs."""
    if not isinstance(config.get("model_type"), str):
        return []
    # These fields could make transformers fetch a kernel or another model.
    config = {name: value for name, value in config.items() if not re.search("implementation|backbone", name)}
    layers = [value for name, value in config.items() if re.fullmatch(r"\w*layers?", name) and type(value) is int]
    found: list[Expected] = []
    # transformers raises errors of many types for a config that it does not know or does not like.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.device("meta"):
        import transformers

        if max(layers, default=0) > _MOST_LAYERS:
            return []
        built = transformers.AutoConfig.for_model(**json.loads(json.dumps(config), object_hook=_with_floats))
        if named := config.get("architectures"):
            classes = [getattr(transformers, named[0])]
        else:
            mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING
            classes = [mapping[type(built)] for mapping in mappings if type(built) in mapping]
        for each in classes:
            if issubclass(each, transformers.PreTrainedModel):
                found += _weights_of(each(built))
    return found


def _with_floats(entries: dict[str, Any]) -> Any:
    """transformers 5 saves infinity as ``{"__float__": "Infinity"}``."""
    return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries


def _weights_of(model: Any) -> list[Expected]:
    states = [model.state_dict(keep_vars=True)]
    with contextlib.suppress(ImportError):  # transformers 5 saves some weights under other names than it holds them by
        from transformers.core_model_loading import revert_weight_conversion

        states.append(revert_weight_conversion(model, dict(states[0])))
    prefix = f"{model.base_model_prefix}."
    base_prefix = prefix if model.base_model is model and not model.can_generate() else None
    if not base_prefix:  # it also loads what its base model saved
        states += [{name.removeprefix(prefix): each for name, each in state.items()} for state in states]
    computed = [re.escape(name) + "$" for name, _ in model.named_buffers() if name not in states[0]]
    listed = (*(model._keys_to_ignore_on_load_unexpected or ()), *(model._keys_to_ignore_on_load_missing or ()))
    ignored = "|".join([_FORMER_BUFFERS, *computed, *listed])
    conv1d = {id(each.weight) for each in model.modules() if type(each).__name__ == "Conv1D"}
    found = []
    for state in states:
        first: dict[int, str] = {}
        tied = {name: first[id(each)] for name, each in state.items() if first.setdefault(id(each), name) != name}
        shapes = {name: tuple(each.shape) for name, each in state.items()}
        renamed = {name: first[id(each)] for name, each in states[0].items() if name not in state and id(each) in first}
        transposed = {name for name, each in state.items() if id(each) in conv1d}
        found.append(Expected(type(model).__name__, shapes, tied, base_prefix, ignored, renamed, transposed))
    return found
