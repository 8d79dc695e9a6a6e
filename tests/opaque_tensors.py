"""Tensor subclasses whose memory does not hold their values."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """Like an FP8 parameter: codes and one scale, and every slice of it is a dequantized temporary."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=values.device)

    def __init__(self, values):
        self.quantize(values)

    def quantize(self, values):
        self.scale = 2.0 ** (values.abs().max().clamp(min=1) / 127).log2().ceil()
        self.codes = (values / self.scale).round().to(torch.int8)

    def held(self):
        return (self.codes * self.scale).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        plain = tree_map_only(Scaled, Scaled.held, args)
        if func is aten.copy_.default and isinstance(args[0], Scaled):
            args[0].quantize(plain[1])
            return args[0]
        result = func(*plain, **(kwargs or {}))
        return cls(result) if func in (aten.detach.default, aten.view.default) else result


class Dequantizing(Scaled):
    """Gives its values only when asked by name."""

    def dequantize(self):
        return self.held()

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is aten.copy_.default and not isinstance(args[0], Scaled):
            raise NotImplementedError("call dequantize")
        return super().__torch_dispatch__(func, types, args, kwargs)


class DropsCopies(Scaled):
    """Answers every operation on clones, so no copy into it or out of it has any effect."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return func(*tree_map_only(torch.Tensor, lambda x: x.held() if isinstance(x, Scaled) else x.clone(), args))


class ReadOnly(DropsCopies):
    def dequantize(self):
        return self.held()
