"""The account of the settings that a conversion does not read: each is harmless, reported by name, or refused.

The lists are in ``known_settings.toml``.
"""

import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any

from shardbook.errors import CheckpointError, some
from shardbook.models.ledger import Ledger
from shardbook.models.record import NAMES_READ, Record
from shardbook.models.table import Family

#: Where a NeMo config keeps the config.json that it was made from, so that the way back loses nothing.
KEPT_CONFIG = "hf_config"

_KNOWN = tomllib.loads(resources.files(__package__).joinpath("known_settings.toml").read_text("utf-8"))
#: The settings that do change the result and those that may, each with the values at which it has no effect.
CHANGES: dict[str, list[Any]] = _KNOWN["changes"]
UNCLEAR: dict[str, list[Any]] = _KNOWN["unclear"]
HARMLESS_IN_HF = frozenset(_KNOWN["hf"]["harmless"].split())
_HARMLESS = " ".join(_KNOWN["harmless"].values()).split()
_CLASSIFIED = {*NAMES_READ, *_HARMLESS, *CHANGES, *UNCLEAR, "target", "_target_", KEPT_CONFIG}
_MOST_NAMED = 50


def unclassified(names: Iterable[str]) -> list[str]:
    return sorted(set(map(str, names)) - _CLASSIFIED)


def _is_neutral(value: Any, neutral: list[Any]) -> bool:
    if isinstance(value, list | tuple):
        return all(each in neutral for each in value)
    if isinstance(value, Mapping) and value:
        value = value.get("_target_", value.get("peft_scheme", value))
    if isinstance(value, str):  # a number or a flag may have been typed in quotes
        return value.lower() in [str(each).lower() for each in neutral]
    return value is None or (isinstance(value, int | float | dict) and value in neutral)


def _set_in(record: Record, neutral: Mapping[str, list[Any]]) -> list[str]:
    has_experts = record.fields.get("num_moe_experts") or record.fields.get("num_experts")
    fields = [each for each in record.fields.items() if has_experts or not str(each[0]).startswith("moe_")]
    return [
        f"{name}={value!r:.80}" for name, value in fields if name in neutral and not _is_neutral(value, neutral[name])
    ]


def _is_class(kind: str, name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in _KNOWN["classes"][kind])


def changes_in(record: Record) -> list[str]:
    """What in the record is known to change the result, although no setting of ours can express it."""
    is_yarn = record.fields.get("position_embedding_type") == "yarn"
    changes = {name: neutral for name, neutral in CHANGES.items() if not (is_yarn and name.startswith("yarn_"))}
    return [*_set_in(record, changes), *(f"the class {name}" for name in record.classes if _is_class("changing", name))]


def account_for_record(record: Record, target: str, ledger: Ledger) -> None:
    """Call this when the output is described by our settings, and the record stays behind."""
    if changes := changes_in(record):
        raise CheckpointError(
            f"The checkpoint has {some(changes, 10)}, which changes what the model computes and which {target} cannot "
            "express. Convert --to torch_dist, which keeps the checkpoint's own settings."
        )
    _report(unknown_in(record), ledger)


def unknown_in(record: Record) -> list[str]:
    """What in the record may or may not change the result."""
    classes = [f"the class {name}" for name in record.classes if not _is_class("plain", name)]
    return [*unclassified(record.fields), *_set_in(record, UNCLEAR), *classes]


def account_for_config(config: Mapping[str, Any], family: Family, ledger: Ledger) -> None:
    """Call this when a Hugging Face model is described to Megatron by its family's table."""
    _report(unknown_fields(config, family), ledger)


def unknown_fields(config: Mapping[str, Any], family: Family) -> list[str]:
    known = {*HARMLESS_IN_HF, *family.harmless, *(field.name for field in family.fields)}
    return sorted(name for name, value in config.items() if name not in known and value is not None)


def _report(names: list[str], ledger: Ledger) -> None:
    if names:
        ledger.note(
            f"The effect of these settings is not known, and they were not applied: {some(names, _MOST_NAMED)}. "
            "If one of them changes what the model computes, the output is a different model."
        )
