"""Between Hugging Face's config.json and settings, by a family's table."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from shardbook.errors import CheckpointError, some
from shardbook.models.known_settings import unknown_fields
from shardbook.models.ledger import Ledger
from shardbook.models.record import Record
from shardbook.models.settings import (
    IN_CODE,
    ZERO_CENTRED,
    Settings,
    completed,
    differences,
    every_layer,
    with_one_width,
)
from shardbook.models.table import Config, Family, Field
from shardbook.models.tables import all_families
from shardbook.tensors import dtype_name

_ADD_A_TABLE = 'Give a table of your own with --family, as the guide\'s page "Writing a converter" shows'
_NUMBER = re.compile(r"(?<=\.)(\d+|\{\w+\})(?=\.)|\[.*")


def find_family(config: Config) -> Family | None:
    return next((family for family in all_families() if family.model_type == config.get("model_type")), None)


def family_of(config: Config, names: Collection[str] = ()) -> Family:
    """The family of a Hugging Face config, which must have a table. The weights' `names` make a refusal clearer."""
    if family := find_family(config):
        return family
    raise CheckpointError(
        f"There is no table for the model type {config.get('model_type')!r}. {_nearest(config, names)} "
        f"{_ADD_A_TABLE}, or convert --to safetensors, which keeps the names."
    )


def _nearest(config: Config, names: Collection[str]) -> str:
    """Which family is most like a model that has no table, by the names of its weights and then of its fields."""
    kinds = {_NUMBER.sub("", name): name for name in reversed(list(names))}

    def compared(family: Family) -> tuple[list[str], list[str], list[str]]:
        known = {_NUMBER.sub("", name) for row in family.weights for name in row.hf_names}
        usual = (row for row in family.weights if row.layers is every_layer and "{layer}" in row.megatron)
        needed = (name for row in usual if names and not row.only_if for name in row.hf_names)
        lacking = [name for name in needed if _NUMBER.sub("", name) not in kinds]
        return sorted(kinds[kind] for kind in kinds.keys() - known), lacking, unknown_fields(config, family)

    found = [(family, *compared(family)) for family in all_families()]
    family, extra, lacking, fields = min(found, key=lambda each: (len(each[1]) + len(each[2]), len(each[3])))
    if kinds and len(extra) > 0.75 * len(kinds):
        return "No family has weights with similar names."
    parts = {"also has weights like": extra, "lacks": lacking, "has the config fields": fields}
    unlike = [f"{words} {some(each, 6)}" for words, each in parts.items() if each]
    return f"The nearest family is {family.name}. This model {'; it '.join(unlike) or 'has the same names'}."


def config_dtype(config: Config) -> torch.dtype | None:
    """The dtype that a config says its weights have."""
    dtype = vars(torch).get(str(config.get("dtype") or config.get("torch_dtype")))
    return dtype if isinstance(dtype, torch.dtype) else None


def dtype_fields(config: Config, dtype: torch.dtype) -> dict[str, str]:
    """The fields that state `dtype`. Every version of transformers reads the older name."""
    return dict.fromkeys(
        [name for name in ("dtype", "torch_dtype") if name in config] or ["torch_dtype"], dtype_name(dtype)
    )


def _respelled(config: Config, family: Family | None) -> dict[str, Any]:
    """A config in the words of its family's table, with RoPE spelled as before transformers 5."""
    config = {**config, **(family.as_read(config) if family else {})}
    newer = config.pop("rope_parameters", None)
    rope = config.get("rope_scaling") or newer  # as in transformers 5
    if rope:
        if not isinstance(rope, Mapping):
            raise CheckpointError(f"Expected a mapping for the RoPE settings of the config, found {rope!r}.")
        rope = dict(rope)
        config.update({name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope})
        rope.setdefault("rope_type", rope.pop("type", "default"))
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return config


def for_both_versions(config: Config, ledger: Ledger) -> dict[str, Any]:
    """The config with what only transformers 5 would read said again in the words of version 4."""
    if (family := find_family(config)) is None:
        return dict(config)
    meant = _respelled(config, family) | {name: config[name] for name in ["rope_scaling"] if config.get(name)}
    read = {field.name: config.get(field.name, field.default) for field in family.fields}
    if misread := {name: meant[name] for name in read if meant.get(name, read[name]) != read[name]}:
        ledger.note(f"The config now states {some(misread)} so that transformers 4 builds the same model as version 5.")
    return ledger.update(config, misread)


def with_defaults(config: Config, family: Family | None = None) -> dict[str, Any]:
    """A config in the words of its family's table, with every field of that table present."""
    family = family or find_family(config)
    config = _respelled(config, family)
    if family:
        config = {field.name: field.default for field in family.fields} | config
        plain = {each.name: each for each in family.fields if each.setting and not (each.values or each.write)}
        stated = {str(field.setting): config[name] for name, field in plain.items() if config[name] is not None}
        settings = completed({**family.fixed, **stated})
        for name, field in plain.items():
            if not isinstance(config[name], bool):
                config[name] = settings[str(field.setting)] if config[name] or field.default is None else None
    return config


def stated_settings(config: Config, family: Family | None = None) -> Settings:
    """The settings that a Hugging Face config and its family state. It refuses a field that Megatron cannot honour."""
    family = family or family_of(config)
    config, settings, origins = with_defaults(config, family), dict(family.fixed), dict[str, str]()
    for field in sorted(family.fields, key=lambda field: field.read is not None):
        value = config[field.name]
        is_free = field.setting or field.write
        allowed = list(field.values) if field.values else [value] if is_free else [field.default, None]
        if value not in allowed:
            raise CheckpointError(
                f"The config has {field.name}={value!r:.200}, which Megatron's GPT cannot honour. "
                f"It can have {some(repr(each) for each in allowed if each is not None) or 'only null'}."
            )
        if field.read:
            value = field.read(config, completed(settings))
        elif field.values:
            value = field.values[value]
        if field.setting and value is not None:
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
        spellings = (each for each, meaning in field.values.items() if meaning == settings.get(str(field.setting)))
        return next(spellings, field.default)
    return field.write(settings) if field.write else settings.get(str(field.setting))


def _fields(family: Family, settings: Settings) -> dict[str, Any]:
    if all(field.setting != "moe_ffn_hidden_size" for field in family.fields):
        settings = with_one_width(settings)
    fields = {field.name: _value(field, settings) for field in family.fields if field.setting or field.write}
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


def _distance(obstacle: str) -> float:
    """A setting that changes what a layer is made of sets two families further apart than one that does not."""
    adds_weights = ("qk_layernorm", "num_moe_experts", "multi_latent_attention", "add_", *IN_CODE)
    return math.inf if obstacle.startswith("these settings") else 1.5 if obstacle.startswith(adds_weights) else 1


def choose_family(settings: Settings, base: Config, record: Record | None) -> Family:
    """The family that can express `settings`: that of the config or the record, if it can, or else the first."""
    preferred = find_family(base) or (record.family if record else None)
    # Storing the norms' gains in another way would round them.
    families = sorted(all_families(), key=lambda each: each.fixed.get(ZERO_CENTRED, False) != settings[ZERO_CENTRED])
    misfits = []
    for family in [preferred, *families] if preferred else families:
        if not (found := obstacles(family, settings)):
            return family
        misfits.append((family, found))
    family, found = min(misfits, key=lambda each: sum(map(_distance, each[1])))
    raise CheckpointError(
        f"No Hugging Face family with a table computes what this model does. The nearest, {family.name}, "
        f"cannot have {some(found, 10)}. {_ADD_A_TABLE}."
    )


def hf_config(family: Family, settings: Settings, base: Config, ledger: Ledger) -> dict[str, Any]:
    """The config.json for `settings`. Whatever in `base` is still true keeps its spelling."""
    wanted = _fields(family, settings)
    if not base:
        return wanted
    full = with_defaults(base)
    if find_family(base) is family:
        meant = _fields(family, settings_of(base))
        still_true = [
            field for field in family.fields if field.name in meant and meant[field.name] == wanted[field.name]
        ]
        # Fields that are read together keep their spelling only together.
        is_changed = any(field.write and field not in still_true for field in family.fields)
        wanted |= {field.name: full[field.name] for field in still_true if not (field.write and is_changed)}
    changed = ledger.update(full, wanted)
    return dict(base) if changed == full else changed | wanted
