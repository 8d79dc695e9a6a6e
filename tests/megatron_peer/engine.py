"""A CPU stand-in for the six modules of Transformer Engine that Megatron derives its own from.

Megatron's layer spec, wrappers, checkpoint keys and sharding stay real. The parameters' names and order, and which
modules have an `_extra_state`, are as in Transformer Engine 2.21.0's source. There is no FP8, and no
sequence parallelism.

Importing this module, before Megatron, puts the stand-in in place.
"""

import sys
import types

import placeholders
import torch
from torch.nn import functional

#: What Megatron is told. From 2.14 on it would look for fused operations that are not imitated.
VERSION = "2.12.0"


def _parameter(*shape, dtype):
    return torch.nn.Parameter(torch.zeros(shape, dtype=dtype))


def _scale(size, zero_centered, dtype):
    return torch.nn.Parameter(torch.full((size,), 0 if zero_centered else 1, dtype=dtype))


def _normalize(x, weight, bias, eps, zero_centered):
    scale = weight + 1 if zero_centered else weight
    if bias is None:
        return functional.rms_norm(x, scale.shape, scale, eps)
    return functional.layer_norm(x, scale.shape, scale, bias, eps)


class _Module(torch.nn.Module):
    fp8 = fp8_calibration = False

    def __init__(self):
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def init_fp8_metadata(self, num_gemms=1):
        pass

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        if state is not None and not (isinstance(state, torch.Tensor) and state.numel() == 0):
            raise RuntimeError(f"Transformer Engine would take this _extra_state for FP8 scales: {state!r}")


class _Norm(_Module):
    def __init__(self, eps, zero_centered_gamma, params_dtype, normalized_shape=None, hidden_size=None, **_):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.weight = _scale(normalized_shape or hidden_size, zero_centered_gamma, params_dtype)
        if isinstance(self, LayerNorm):
            self.bias = _parameter(*self.weight.shape, dtype=params_dtype)

    def forward(self, x):
        return _normalize(x, self.weight, getattr(self, "bias", None), self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    pass


class RMSNorm(_Norm):
    pass


class _Linear(_Module):
    def __init__(self, in_features, out_features, bias, return_bias, parallel_mode, tp_group, tp_size, **options):
        super().__init__()
        self._initialize, self._tracker = options.get("init_method"), options.get("get_rng_state_tracker")
        self._generator = [name] if (name := options.get("rng_tracker_name")) else []
        self.use_bias, self.return_bias, self.sequence_parallel = bias, return_bias, False
        self.parallel_mode, self.tp_group, self.tp_size = parallel_mode, tp_group, tp_size
        self.in_features = in_features // (tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (tp_size if parallel_mode == "column" else 1)

    def _add_weights(self, dtype, suffix=""):
        weight = _parameter(self.out_features, self.in_features, dtype=dtype)
        if self._initialize and self._tracker:  # only a trainer has seeded the tracker
            with self._tracker().fork(*self._generator):
                self._initialize(weight)
        bias = _parameter(self.out_features, dtype=dtype) if self.use_bias else torch.empty(0, dtype=dtype)
        setattr(self, f"weight{suffix}", weight)
        setattr(self, f"bias{suffix}", bias)
        for split in (weight, bias) if self.parallel_mode == "column" else (weight,):
            split.tensor_model_parallel, split.partition_stride = True, 1
            split.partition_dim = int(self.parallel_mode == "row")

    def _summed(self, tensor):
        torch.distributed.all_reduce(tensor, group=self.tp_group)
        return tensor

    def _project(self, x, suffix=""):
        if self.parallel_mode == "column" and self.tp_size > 1 and x.requires_grad:
            x = x.view_as(x)  # so that the hook sees only this layer's part of the gradient
            x.register_hook(lambda gradient: self._summed(gradient.contiguous().clone()))
        out = functional.linear(x, getattr(self, f"weight{suffix}"))
        if self.parallel_mode == "row" and self.tp_size > 1:
            self._summed(out.detach())
        return out + getattr(self, f"bias{suffix}") if self.use_bias and not self.return_bias else out


class Linear(_Linear):
    def __init__(self, params_dtype, **options):
        super().__init__(**options)
        self._add_weights(params_dtype)

    def forward(self, x, **_):
        return (self._project(x), self.bias) if self.return_bias else self._project(x)


class LayerNormLinear(_Linear):
    return_layernorm_output = False  # an adapter sets it, to get the linear layer's input

    def __init__(self, params_dtype, normalization, eps, zero_centered_gamma, **options):
        super().__init__(**options)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.layer_norm_weight = _scale(self.in_features, zero_centered_gamma, params_dtype)
        self.layer_norm_bias = None
        if normalization == "LayerNorm":
            self.layer_norm_bias = _parameter(self.in_features, dtype=params_dtype)
        self._add_weights(params_dtype)

    def forward(self, x, **_):
        x = _normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        others = [self.bias] * self.return_bias + [x] * self.return_layernorm_output
        return (self._project(x), *others) if others else self._project(x)


class GroupedLinear(_Linear):
    def __init__(self, num_gemms, params_dtype, **options):
        super().__init__(**options)
        self.num_gemms = num_gemms
        for expert in range(num_gemms):
            self._add_weights(params_dtype, expert)

    def forward(self, x, splits, **_):
        out = torch.cat([self._project(rows, expert) for expert, rows in enumerate(x.split(splits))])
        return (out, [getattr(self, f"bias{expert}") for expert in range(self.num_gemms)]) if self.return_bias else out


class DotProductAttention(_Module):
    def __init__(self, num_attention_heads, tp_size, softmax_scale=None, window_size=None, softmax_type="vanilla", **_):
        super().__init__()
        self.scale, self.window_size = softmax_scale, window_size
        self.softmax_offset = None
        if softmax_type != "vanilla":
            zeros = torch.zeros(num_attention_heads // tp_size)
            self.softmax_offset = torch.nn.Parameter(zeros) if softmax_type == "learnable" else zeros
        self.register_load_state_dict_post_hook(self._forgive_missing_state)

    @staticmethod
    def _forgive_missing_state(module, keys):
        """Megatron stores this module's `_extra_state` only beside a learnable `softmax_offset`."""
        keys.missing_keys[:] = [key for key in keys.missing_keys if "core_attention._extra_state" not in key]

    def forward(self, query, key, value, attention_mask, attn_mask_type, **_):
        """Each input is [position, batch, head, channel]. As in the original, a causal type ignores the mask."""
        if attn_mask_type != "causal":
            raise NotImplementedError(attn_mask_type)
        length, _, heads, channels = query.shape
        key, value = (each.repeat_interleave(heads // each.shape[2], dim=2) for each in (key, value))
        scores = torch.einsum("qbhc,kbhc->bhqk", query, key) * (self.scale or channels**-0.5)
        visible = torch.ones(length, length, dtype=torch.bool).tril()
        if self.window_size and self.window_size[0] >= 0:
            visible = visible.triu(-self.window_size[0])
        scores = scores.masked_fill(~visible, -torch.inf)
        if self.softmax_offset is not None:  # a sink: one more score, which has no value
            scores = torch.cat([scores, self.softmax_offset.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        return torch.einsum("bhqk,kbhc->qbhc", scores.softmax(-1)[..., :length], value).flatten(2).contiguous()


def _install():
    parts = "common common.recipe pytorch pytorch.distributed pytorch.fp8 pytorch.ops pytorch.router pytorch.tensor"
    parts += " pytorch.tensor.float8_tensor"
    placeholders.add("transformer_engine", *(f"transformer_engine.{part}" for part in parts.split()))
    package = sys.modules["transformer_engine"]
    package.__version__ = VERSION
    for module in (LayerNorm, RMSNorm, Linear, LayerNormLinear, GroupedLinear, DotProductAttention):
        setattr(package.pytorch, module.__name__, module)
    package.pytorch.fp8.FP8GlobalStateManager = types.SimpleNamespace(is_fp8_enabled=lambda: False)
    package.pytorch.cpu_offload = package.pytorch.cpu_offload_v1 = None


_install()
