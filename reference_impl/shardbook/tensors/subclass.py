"""Read and fill tensor subclasses, such as FP8 parameters, whose memory does not hold their values."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from shardbook.errors import CheckpointError

_INERT_HOOKS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    torch.Tensor.__torch_dispatch__,
    torch.nn.Parameter.__torch_function__,
)


@functools.cache
def _intercepts_operations(kind: type[torch.Tensor]) -> bool:
    hooks = (kind.__torch_function__, kind.__torch_dispatch__)
    return any(getattr(hook, "__func__", hook) not in _INERT_HOOKS for hook in hooks)


def is_opaque(value: object) -> bool:
    """Whether this is a tensor whose class decides what its values are. A mere ``nn.Parameter`` is not."""
    return type(value) is not torch.Tensor and isinstance(value, torch.Tensor) and _intercepts_operations(type(value))


def has_own_storage(tensor: torch.Tensor) -> bool:
    """Whether an opaque tensor keeps its values in a form of its own, and does not merely watch what is done to it."""
    kind = type(tensor)
    dispatch = getattr(kind.__torch_dispatch__, "__func__", kind.__torch_dispatch__)
    return dispatch not in _INERT_HOOKS or kind.dequantize is not torch.Tensor.dequantize


def plain_values(tensor: torch.Tensor, name: str = "a tensor") -> torch.Tensor:
    """The tensor itself or, if it is opaque, a copy of its values in host memory."""
    if not is_opaque(tensor):
        return tensor
    with _refusing(f"Cannot read the values of {name}", tensor, "Convert it to an ordinary tensor first."):
        source = tensor if type(tensor).dequantize is torch.Tensor.dequantize else tensor.dequantize()
        if source.shape != tensor.shape:
            raise ValueError(f"it has the shape {tuple(tensor.shape)}, and dequantizes to {tuple(source.shape)}")
        values = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        values.copy_(source)
        if not _bits(values).any():  # either it is all zeros, or its class dropped the copy
            _bits(values).fill_(1)
            values.copy_(source)
            if _bits(values).any():
                raise ValueError("copying from it has no effect")
    return values


def fill_opaque(tensor: torch.Tensor, values: torch.Tensor, name: str) -> None:
    """Give an opaque tensor new values in one copy: its slices may be temporaries, or share one scale."""
    before, values = plain_values(tensor, name), plain_values(values, name).to("cpu", tensor.dtype)

    def changed_by(new: torch.Tensor) -> bool:
        tensor.copy_(new.to(tensor.device))
        return not torch.equal(_bits(plain_values(tensor, name)), _bits(before))

    with _refusing(f"Cannot load into {name}", tensor, "Ask for it with data=None, and convert the result."):
        if torch.equal(_bits(values), _bits(before)) or changed_by(values):
            return
        # Either the new values round to the old ones, or its class dropped the copy.
        if not changed_by(torch.full_like(before, 0 if _bits(before).any() else 1)):
            raise ValueError("copying into it has no effect")
        changed_by(values)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


@contextlib.contextmanager
def _refusing(problem: str, tensor: torch.Tensor, remedy: str) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except CheckpointError:
        raise
    except Exception as error:  # the subclass's own code may raise anything
        raise CheckpointError(f"{problem}, which is a {type(tensor).__name__} ({error}). {remedy}") from error
