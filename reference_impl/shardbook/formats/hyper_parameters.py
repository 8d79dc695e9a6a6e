"""A Lightning checkpoint's hyper-parameters as plain data, read from inert OmegaConf objects."""

import argparse
import itertools
from collections.abc import Mapping
from typing import Any

from shardbook import limits
from shardbook.formats.yaml_config import resolve
from shardbook.storage.unpickle import Placeholder


def model_config(state: Mapping[Any, Any], source: object) -> dict[str, Any]:
    """The config that NeMo stores as the hyper-parameter ``cfg``, or else all the hyper-parameters, or nothing."""
    visits = itertools.count()

    def plain(value: Any) -> Any:
        limits.enforce(f"The number of hyper-parameters in {source}", next(visits), limits.YAML_NODES)
        if isinstance(value, Placeholder) and value.module.startswith("omegaconf.") and isinstance(value.state, dict):
            # Containers have `_content` and leaves `_val`. Following `_parent` would go in circles.
            return plain(value.state.get("_content", value.state.get("_val")))
        if isinstance(value, Placeholder) and value.dict_items:  # such as Lightning's AttributeDict
            return plain(value.dict_items)
        if isinstance(value, argparse.Namespace):
            return plain(vars(value))
        if isinstance(value, dict):
            return {key if isinstance(key, str | int) else str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if isinstance(value, str | int | float | None) else _as_text(value)

    config = plain(state.get("hyper_parameters"))
    if not isinstance(config, dict):
        return {}
    resolved: dict[str, Any] = resolve(config["cfg"] if isinstance(config.get("cfg"), dict) else config, source)
    return resolved


def _as_text(value: Any) -> Any:
    is_numpy_number = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_numpy_number else str(value)
