"""A Lightning checkpoint's hyper-parameters as plain data, read from inert OmegaConf objects."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from shardbook import limits
from shardbook.errors import parsing
from shardbook.formats.yaml_config import resolve, yaml_bytes
from shardbook.storage.unpickle import Placeholder


def model_config(state: Mapping[Any, Any], source: object) -> dict[str, Any]:
    """The config that NeMo stores as the hyper-parameter ``cfg``, or else all the hyper-parameters, or nothing."""

    def inside(value: Any) -> Iterable[Any]:
        value = _unwrapped(value)
        return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()

    def plain(value: Any) -> Any:
        value = _unwrapped(value)
        if isinstance(value, dict):
            return {key if isinstance(key, str | int) else str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if isinstance(value, str | int | float | None) else _as_text(value)

    stored = state.get("hyper_parameters")
    limits.enforce(
        f"The number of hyper-parameters in {source}", limits.expanded_size(stored, inside), limits.YAML_NODES
    )
    config = plain(stored)
    if not isinstance(config, dict):
        return {}
    resolved: dict[str, Any] = resolve(config["cfg"] if isinstance(config.get("cfg"), dict) else config, source)
    return resolved


def as_hyper_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """The entries of a Lightning checkpoint that pass `config` to the model's constructor as ``cfg``."""
    if "target" not in config:
        return {"hyper_parameters": {"cfg": config}, "hparams_name": "kwargs"}
    from omegaconf import OmegaConf  # slow to import; NeMo's models accept nothing but its DictConfig

    with parsing("The model's config", "one that OmegaConf can hold"):
        cfg = OmegaConf.create(yaml.load(yaml_bytes(config), yaml.SafeLoader))
    return {"hyper_parameters": {"cfg": cfg}, "hparams_name": "kwargs"}


def _unwrapped(value: Any) -> Any:
    """The dict, list or value that a config's class holds."""
    if isinstance(value, Placeholder) and value.module.startswith("omegaconf.") and isinstance(value.state, dict):
        # Containers have `_content` and leaves `_val`. Following `_parent` would go in circles.
        return _unwrapped(value.state.get("_content", value.state.get("_val")))
    if isinstance(value, Placeholder) and value.dict_items:  # such as Lightning's AttributeDict
        return value.dict_items
    return vars(value) if isinstance(value, argparse.Namespace) else value


def _as_text(value: Any) -> Any:
    is_numpy_number = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_numpy_number else str(value)
