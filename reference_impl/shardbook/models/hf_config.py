"""Between Hugging Face's config.json and settings, by a family's table."""

from collections.abc import Mapping
from typing import Any

import torch

from shardbook.errors import CheckpointError, some
from shardbook.models.families import FAMILIES
from shardbook.models.ledger import Ledger
from shardbook.models.settings import Settings, completed, differences, with_one_width
from shardbook.models.table import Family, Field
from shardbook.tensors import dtype_name

Config = Mapping[str, Any]


def find_family(config: Config) -> Family | None:
    return next((family for family in FAMILIES if family.model_type == config.get("model_type")), None)


def family_of(config: Config) -> Family:
    """The family of a Hugging Face config, which must have a table."""
    if family := find_family(config):
        return family
    raise CheckpointError(
        f"There is no table for the model type {config.get('model_type')!r}, only for "
        f'{some((each.name for each in FAMILIES), 20)}. Add one as the guide\'s page "Writing a converter" shows, '
        "or convert --to safetensors, which keeps the names."
    )


def config_dtype(config: Config) -> torch.dtype | None:
    """The dtype that a config says its weights have."""
    dtype = vars(torch).get(str(config.get("dtype") or config.get("torch_dtype")))
    return dtype if isinstance(dtype, torch.dtype) else None


def dtype_fields(config: Config, dtype: torch.dtype) -> dict[str, str]:
    """The fields that state `dtype`. Every version of transformers reads the older name."""
    return dict.fromkeys(
        [name for name in ("dtype", "torch_dtype") if name in config] or ["torch_dtype"], dtype_name(dtype)
    )


def with_defaults(config: Config, family: Family | None = None) -> dict[str, Any]:
    """A config with every field of its family's table present, and RoPE spelled as before transformers 5."""
    config = dict(config)
    newer = config.pop("rope_parameters", None)
    rope = config.get("rope_scaling") or newer  # as in transformers 5
    if rope:
        if not isinstance(rope, Mapping):
            raise CheckpointError(f"Expected a mapping for the RoPE settings of the config, found {rope!r}.")
        rope = dict(rope)
        config.update({name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope})
        rope.setdefault("rope_type", rope.pop("type", "default"))
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if family := family or find_family(config):
        config = {field.name: field.default for field in family.fields} | config
        plain = {each.name: each for each in family.fields if each.setting and not (each.values or each.write)}
        stated = {str(field.setting): config[name] for name, field in plain.items() if config[name] is not None}
        settings = completed({**family.fixed, **stated})
        for name, field in plain.items():
            if config[name] is not False:
                config[name] = settings[str(field.setting)] if config[name] or field.default is None else None
    return config


def stated_settings(config: Config, family: Family | None = None) -> Settings:
    """The settings that a Hugging Face config and its family state. It refuses a field that Megatron cannot honour."""
    family = family or family_of(config)
    config, settings, origins = with_defaults(config, family), dict(family.fixed), dict[str, str]()
    for field in sorted(family.fields, key=lambda field: field.read is not None):
        value = config[field.name]
        allowed = list(field.values) if field.values else [value] if field.setting else [field.default, None]
        if value not in allowed:
            raise CheckpointError(
                f"The config has {field.name}={value!r}, which Megatron's GPT cannot honour. "
                f"It can have {some(repr(each) for each in allowed if each is not None)}."
            )
        if field.setting and value is not None:
            value = field.values[value] if field.values else value
            value = field.read(value, completed(settings)) if field.read else value
            if settings.setdefault(field.setting, value) != value:
                raise CheckpointError(
                    f"The config's {origins.get(field.setting, 'model_type')} and {field.name} differ, "
                    f"but Megatron has one setting for both, {field.setting}."
                )
            origins[field.setting] = field.name
    if "vocab_size" not in settings:
        raise CheckpointError("The config does not state vocab_size.")
    return settings


def settings_of(config: Config, family: Family | None = None) -> Settings:
    return completed(stated_settings(config, family))


def _value(field: Field, settings: Settings) -> Any:
    """The field's value for these settings, or its default if it has no spelling for them."""
    if field.values:
        spellings = (each for each, meaning in field.values.items() if meaning == settings[str(field.setting)])
        return next(spellings, field.default)
    return field.write(settings) if field.write else settings[str(field.setting)]


def _fields(family: Family, settings: Settings) -> dict[str, Any]:
    if all(field.setting != "moe_ffn_hidden_size" for field in family.fields):
        settings = with_one_width(settings)
    fields = {field.name: _value(field, settings) for field in family.fields if field.setting}
    return {"architectures": [family.architecture], "model_type": family.model_type, **fields}


def obstacles(family: Family, settings: Settings) -> list[str]:
    """The settings that `family` cannot express: those that come back changed from its config.json."""
    try:
        names = differences(settings, settings_of(_fields(family, settings), family))
    except CheckpointError as error:
        return [f"these settings ({error})"]
    if not settings["num_moe_experts"] and any("{expert}" in row.megatron for row in family.weights):
        names.append("num_moe_experts")
    return [f"{name}={settings[name]!r}" for name in names] or list(family.refusals(settings))


def choose_family(settings: Settings, preferred: Family | None) -> Family:
    """The family that can express `settings`."""
    family = min([preferred, *FAMILIES] if preferred else FAMILIES, key=lambda each: len(obstacles(each, settings)))
    if found := obstacles(family, settings):
        raise CheckpointError(
            f"No Hugging Face family with a table computes what this model does. The nearest, {family.name}, "
            f'cannot have {some(found, 10)}. Add a table as the guide\'s page "Writing a converter" shows.'
        )
    return family


def hf_config(family: Family, settings: Settings, base: Config, ledger: Ledger) -> dict[str, Any]:
    """The config.json for `settings`. Whatever in `base` is still true keeps its spelling."""
    wanted = _fields(family, settings)
    if not base:
        return wanted
    full = with_defaults(base)
    if find_family(base) is family:
        meant = _fields(family, settings_of(base))
        names = (field.name for field in family.fields if field.setting)
        wanted |= {name: full[name] for name in names if meant[name] == wanted[name]}
    changed = ledger.update(full, wanted)
    return dict(base) if changed == full else changed | wanted
