"""Shard an optimizer's state exactly as the weights it belongs to are sharded."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from shardbook.dist_checkpointing.dict_utils import nested_values
from shardbook.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
    StateDict,
    is_wrapper,
)
from shardbook.errors import CheckpointError
from shardbook.tensors import is_opaque

_Weight = TypeVar("_Weight", bound=ShardedTensor | ShardedTensorFactory)


def get_optim_param_to_id_map(optim_params_iter: Iterable[torch.Tensor]) -> dict[int, int]:
    """From ``id(parameter)`` to the number that an optimizer's state dict gives it."""
    return {identity: number for number, identity in enumerate(dict.fromkeys(map(id, optim_params_iter)))}


def get_param_id_to_sharded_param_map(
    model_sharded_state_dict: ShardedStateDict, optim_params_iter: Iterable[torch.Tensor]
) -> dict[int, ShardedTensor | ShardedTensorFactory]:
    """Match the optimizer's numbered parameters with their sharded weights.

    Args:
        model_sharded_state_dict: Made from ``state_dict(keep_vars=True)``, so that it holds the very parameters.
        optim_params_iter: The optimizer's parameters, group after group.
    """
    parameters = list(optim_params_iter)
    numbers = get_optim_param_to_id_map(parameters)
    weights = [
        leaf
        for leaf in nested_values(model_sharded_state_dict)
        if is_wrapper(leaf, ShardedTensor, ShardedTensorFactory)
    ]
    found = {numbers[id(weight.data)]: weight for weight in weights if id(weight.data) in numbers}
    unmatched = {_address(each) for each in parameters if numbers[id(each)] not in found} - {None}
    detached = [weight.key for weight in weights if _address(weight.data) in unmatched]
    if detached or (parameters and not found):
        example = f", such as {detached[0]!r}," if detached else ""
        raise CheckpointError(
            f"The tensors in the model's sharded state dict{example} are not the optimizer's parameters. "
            "Make it from model.state_dict(keep_vars=True)."
        )
    return found


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None or is_opaque(tensor) or not tensor.numel() else tensor.data_ptr()


def make_sharded_optimizer_tensor(model_param: _Weight, optim_param: torch.Tensor, prefix: str) -> _Weight:
    """Wrap one state tensor as its weight is wrapped, under the key ``<prefix>.<the weight's key>``."""
    changes: dict[str, Any] = {"dtype": optim_param.dtype} if is_wrapper(model_param, ShardedTensor) else {}
    return replace(model_param, key=f"{prefix}.{model_param.key}", data=optim_param, **changes)


def optim_state_to_sharding_state(
    optim_state_dict: StateDict,
    id_to_sharded_param_map: dict[int, ShardedTensor | ShardedTensorFactory],
    exclude_keys: tuple[str, ...] = (),
) -> None:
    """Turn an optimizer's state dict into a sharded one, in place. The optimizer itself is not changed.

    Each state tensor gets the key ``optimizer.state.<kind>.<the weight's key>``. Hyperparameters become common
    state, and each group's list of parameter numbers stays local.

    Args:
        optim_state_dict: From ``optimizer.state_dict()``.
        id_to_sharded_param_map: From :func:`get_param_id_to_sharded_param_map`.
        exclude_keys: Kinds of state to leave out, such as ``step``, which is not shaped like a weight.
    """
    sharded: StateDict = {}
    for number, state in optim_state_dict["state"].items():
        if number not in id_to_sharded_param_map:
            raise CheckpointError(
                f"The optimizer's parameter {number} is not in the model's sharded state dict. "
                "Make that from model.state_dict(keep_vars=True), and wrap every parameter."
            )
        weight, sharded[number] = id_to_sharded_param_map[number], {}
        for kind, value in state.items():
            if kind in exclude_keys:
                continue
            if not isinstance(value, torch.Tensor) or (weight.data is not None and value.shape != weight.data.shape):
                raise CheckpointError(
                    f"The optimizer's {kind!r} is not shaped like {weight.key!r}, so it cannot be sharded like it. "
                    f"Pass exclude_keys=({kind!r},) and save it as common state."
                )
            sharded[number][kind] = make_sharded_optimizer_tensor(weight, value, f"optimizer.state.{kind}")
    optim_state_dict["state"] = sharded
    optim_state_dict["param_groups"] = [
        {**group, "params": LocalNonpersistentObject(group["params"])} for group in optim_state_dict["param_groups"]
    ]
