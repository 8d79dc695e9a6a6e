"""Between Hugging Face's config.json and settings, by a family's table."""

from collections.abc import Mapping
from typing import Any

import torch

from shardbook.errors import CheckpointError, some
from shardbook.models.families import FAMILIES
from shardbook.models.ledger import Ledger
from shardbook.models.settings import TRAITS, Settings, completed
from shardbook.models.table import Family
from shardbook.tensors import dtype_name

# Two traits follow from sizes. A family that stores the size can express the trait.
_IMPLIED_BY = {"grouped_query_attention": "num_query_groups", "custom_head_size": "kv_channels"}


def find_family(config: Mapping[str, Any]) -> Family | None:
    return next((family for family in FAMILIES if family.model_type == config.get("model_type")), None)


def family_of(config: Mapping[str, Any]) -> Family:
    """The family of a Hugging Face config, which must have a table."""
    if family := find_family(config):
        return family
    raise CheckpointError(
        f"There is no table for the model type {config.get('model_type')!r}, only for "
        f'{some((each.name for each in FAMILIES), 20)}. Add one as the guide\'s page "Writing a converter" shows, '
        "or convert --to safetensors, which keeps the names."
    )


def config_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype that a config says its weights have."""
    dtype = vars(torch).get(str(config.get("dtype") or config.get("torch_dtype")))
    return dtype if isinstance(dtype, torch.dtype) else None


def dtype_fields(config: Mapping[str, Any], dtype: torch.dtype) -> dict[str, str]:
    """The fields that state `dtype`. Every version of transformers reads the older name."""
    return dict.fromkeys(
        [name for name in ("dtype", "torch_dtype") if name in config] or ["torch_dtype"], dtype_name(dtype)
    )


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config with every field of its family's table present, and RoPE spelled as before transformers 5."""
    config = dict(config)
    rope = config.pop("rope_parameters", None) or config.get("rope_scaling")
    if rope:
        if not isinstance(rope, Mapping):
            raise CheckpointError(f"Expected a mapping for the RoPE settings of the config, found {rope!r}.")
        rope = dict(rope)
        config.update({name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope})
        rope.setdefault("rope_type", rope.pop("type", "default"))
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if family := find_family(config):
        config = {field.name: field.default for field in family.fields} | config
        sizes = {field.setting: config[field.name] for field in family.fields if field.setting and not field.values}
        settings = completed({name: value for name, value in sizes.items() if value is not None})
        for field in family.fields:
            if field.setting and not field.values and config[field.name] is not False:
                config[field.name] = settings[field.setting] if config[field.name] or field.default is None else None
    return config


def settings_of(config: Mapping[str, Any]) -> Settings:
    """The settings of a Hugging Face config. It refuses a field that Megatron cannot honour."""
    family, config = family_of(config), with_defaults(config)
    settings, origins = dict(family.fixed), dict[str, str]()
    for field in family.fields:
        value = config[field.name]
        allowed = list(field.values) if field.values else [value] if field.setting else [field.default, None]
        if value not in allowed:
            raise CheckpointError(
                f"The config has {field.name}={value!r}, which Megatron's GPT cannot honour. "
                f"It can have {some(repr(each) for each in allowed if each is not None)}."
            )
        if field.setting and value is not None:
            value = field.values[value] if field.values else value
            if settings.setdefault(field.setting, value) != value:
                raise CheckpointError(
                    f"The config's {origins.get(field.setting, 'model_type')} and {field.name} differ, "
                    f"but Megatron has one setting for both, {field.setting}."
                )
            origins[field.setting] = field.name
    if "vocab_size" not in settings:
        raise CheckpointError("The config does not state vocab_size.")
    return completed(settings)


def obstacles(family: Family, settings: Settings) -> list[str]:
    """The settings that `family` cannot express."""
    fields = {field.setting: field for field in family.fields}
    found = []
    for trait, usual in TRAITS.items():
        value, field = settings[trait], fields.get(_IMPLIED_BY.get(trait, trait))
        if field is None:
            fits = value == family.fixed.get(trait, usual)
        elif field.values:
            fits = value in field.values.values()
        else:
            fits = value is not None or trait != "num_moe_experts"
        if not fits:
            found.append(f"{trait}={value!r}")
    return found


def choose_family(settings: Settings, preferred: Family | None) -> Family:
    """The family that can express `settings`."""
    family = min([preferred, *FAMILIES] if preferred else FAMILIES, key=lambda each: len(obstacles(each, settings)))
    if found := obstacles(family, settings):
        raise CheckpointError(
            f"No Hugging Face family with a table computes what this model does. The nearest, {family.name}, "
            f'cannot have {some(found, 10)}. Add a table as the guide\'s page "Writing a converter" shows.'
        )
    return family


def hf_config(family: Family, settings: Settings, base: Mapping[str, Any], ledger: Ledger) -> dict[str, Any]:
    """The config.json for `settings`. Whatever in `base` is still true keeps its spelling."""
    full = with_defaults(base)
    wanted: dict[str, Any] = {"architectures": [family.architecture], "model_type": family.model_type}
    for field in family.fields:
        if field.setting:
            value = settings[field.setting]
            if field.values:
                spellings = [spelling for spelling, meaning in field.values.items() if meaning == value]
                value = full[field.name] if full.get(field.name) in spellings else spellings[0]
            wanted[field.name] = value
    if not base:
        return wanted
    changed = ledger.update(full, wanted)
    return dict(base) if changed == full else changed | wanted
