"""The fields of the families in which only some layers have a sliding window."""

from collections.abc import Callable

from shardbook.errors import CheckpointError
from shardbook.models.settings import Settings, every_layer, window_layers
from shardbook.models.table import Config, Field

_TYPES = ["full_attention", "sliding_attention"]


def window_fields(*, window: int, step: Callable[[Config], int] = lambda config: 2) -> list[Field]:
    """Unless the config lists the layers' types, the last of every `step` layers sees all tokens."""

    def read(config: Config, settings: Settings) -> list[int] | int:
        types = config["layer_types"]
        if types is None:
            return step(config)
        if not isinstance(types, list) or any(each not in _TYPES for each in types):
            raise CheckpointError(f"Expected a list of {' and '.join(_TYPES)} for layer_types, found {types!r}.")
        return list(map(_TYPES.index, types))

    def write(settings: Settings) -> list[str]:
        with_window = set(window_layers(settings))
        return [_TYPES[layer in with_window] for layer in every_layer(settings)]

    return [
        Field("sliding_window", "sliding_window", window),
        Field("layer_types", "window_attn_skip_freq", read=read, write=write),
    ]


def has_window_step(settings: Settings, step: int) -> bool:
    """Whether just the last of every `step` layers sees all tokens."""
    with_window = [layer for layer in every_layer(settings) if (layer + 1) % step]
    return bool(settings["sliding_window"]) and window_layers(settings) == with_window
