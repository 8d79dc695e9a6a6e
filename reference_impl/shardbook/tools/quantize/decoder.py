"""A Llama-style model that runs in float32 with one layer in memory at a time."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.models.families.llama import LLAMA
from shardbook.models.hf_config import with_defaults
from shardbook.models.settings import SIZES, TIED, completed, whole
from shardbook.models.tensorrt_llm import ARCHITECTURES
from shardbook.models.weights import placed_rows
from shardbook.tensors import zeros

#: A hook that is called with the name and the input of each linear layer, and returns the input to use.
#: The keys and values of attention go through it too, as "k_cache" and "v_cache".
Tap = Callable[[str, torch.Tensor], torch.Tensor]
Weights = dict[str, torch.Tensor]

#: The linear layers of a decoder layer. Those in one group read the same input.
SAME_INPUT = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
PROJECTIONS = tuple(name for group in SAME_INPUT for name in group)
_ROPE_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


class Decoder:
    """Runs a Llama, Mistral, Qwen2 or Qwen3 checkpoint that has Hugging Face's names. Refuses any other."""

    def __init__(self, checkpoint: Checkpoint, device: str | None = None) -> None:
        family = checkpoint.config.get("model_type")
        if family not in ARCHITECTURES:
            raise CheckpointError(f"This is a {family!r} model. Only {some(ARCHITECTURES)} models are supported.")
        self.config = config = with_defaults(checkpoint.config)
        self.tensors, self.artifacts, self.device = checkpoint.tensors, checkpoint.artifacts, _device(device)
        self.layers: int = config["num_hidden_layers"]
        self.head_name = "model.embed_tokens.weight" if config.get("tie_word_embeddings") else "lm_head.weight"
        if config.get("hidden_act", "silu") != "silu":
            raise CheckpointError(f"The activation is {config['hidden_act']!r}, and only silu is supported.")
        if config.get("partial_rotary_factor", 1.0) != 1.0:
            raise CheckpointError("The config has a partial_rotary_factor, and only full rotation is supported.")
        for name in ("rms_norm_eps", "rope_theta", "max_position_embeddings"):
            if not isinstance(config[name], int | float) or not config[name] > 0:
                raise CheckpointError(f"The config's {name} should be a positive number, and is {config[name]!r}.")
        self._check_tensors()
        #: For each layer, the full names of its tensors by their names within it.
        self.layer_names: dict[int, dict[str, str]] = {}
        for found in filter(None, map(re.compile(r"model\.layers\.(\d{1,9})\.(.*)").fullmatch, self.tensors)):
            self.layer_names.setdefault(int(found[1]), {})[found[2]] = found[0]
        self._frequencies, self._amplitude = _rope(config)

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        config, qwen = self.config, self.config["model_type"] == "qwen2"
        fields = (field for field in LLAMA.fields if field.setting in SIZES)
        sizes = {str(field.setting): whole(field.name, config[field.name]) for field in fields}
        settings = completed({**sizes, "activation": "swiglu", TIED: config.get("tie_word_embeddings")})
        attention_bias = config.get("attention_bias")
        has_bias = {"linear_qkv": attention_bias or qwen, "linear_proj": attention_bias and not qwen}
        for row, name, hf_names in placed_rows(LLAMA, settings, self.tensors):
            module, kind = name.split(".")[-2:]
            if kind != "bias" or has_bias.get(module, config.get("mlp_bias")):
                parts = row.unfuse(zeros(row.part.shape_for(settings) or (), torch.float32), settings)
                yield from zip(hf_names, (part.shape for part in parts), strict=True)
        for index in range(self.layers if config["model_type"] == "qwen3" else 0):
            for part in "qk":
                yield f"model.layers.{index}.self_attn.{part}_norm.weight", (config["head_dim"],)

    def _check_tensors(self) -> None:
        unused = {name for name in self.tensors if not name.endswith("rotary_emb.inv_freq")} - {"lm_head.weight"}
        for name, shape in self._shapes():
            tensor = self.tensors.get(name)
            if tensor is None or tensor.shape != shape:
                raise CheckpointError(f"The config calls for {name} of shape {list(shape)}, but found {tensor}.")
            if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
                raise CheckpointError(f"{name} is already quantized: {tensor}. Start from the original weights.")
            unused.discard(name)
        if unused:
            raise CheckpointError(f"A {self.config['model_type']} model has no place for {some(sorted(unused))}.")

    def read(self, name: str) -> torch.Tensor:
        values = self.tensors[name].read().to(self.device, torch.float32)
        if not values.abs().max().isfinite():
            raise CheckpointError(f"{name} holds NaN or Inf. Use an earlier checkpoint.")
        return values

    def read_layer(self, index: int) -> Weights:
        """The weights of one layer, by names like ``mlp.up_proj.weight``."""
        return {short: self.read(name) for short, name in self.layer_names[index].items()}

    def embed(self, windows: torch.Tensor) -> torch.Tensor:
        """Look up token ids in the embedding. It can be larger than a layer, so it is read in blocks."""
        table = self.tensors["model.embed_tokens.weight"]
        hidden = torch.empty(*windows.shape, table.shape[1])
        for box, block in table.blocks(max(4 << 20, table.shape[1] * table.dtype.itemsize)):
            rows = windows - box.offset[0]
            here = (rows >= 0) & (rows < len(block))
            hidden[here] = block[rows[here]].float()
        return hidden

    def run_layer(self, index: int, weights: Weights, hidden: torch.Tensor, tap: Tap) -> None:
        """Replace `hidden`, [windows, tokens, width] on the CPU, with the layer's output, a few windows at a time."""
        tokens = 1024 if self.device.type == "cpu" else 8192
        for batch in hidden.split(max(1, tokens // hidden.shape[1])):
            batch.copy_(self._forward(index, weights, batch.to(self.device), tap))

    def _forward(self, index: int, weights: Weights, hidden: torch.Tensor, tap: Tap) -> torch.Tensor:
        def project(name: str, values: torch.Tensor) -> torch.Tensor:
            return functional.linear(tap(name, values), weights[f"{name}.weight"], weights.get(f"{name}.bias"))

        normed = self._norm(hidden, weights["input_layernorm.weight"])
        query, key, value = (
            project(f"self_attn.{part}_proj", normed).unflatten(-1, (-1, self.config["head_dim"])).transpose(1, 2)
            for part in "qkv"
        )
        if "self_attn.q_norm.weight" in weights:
            query = self._norm(query, weights["self_attn.q_norm.weight"])
            key = self._norm(key, weights["self_attn.k_norm.weight"])
        query, key = self._rotate(query, key)
        mask = self._window_mask(index, hidden.shape[1])
        attended = functional.scaled_dot_product_attention(
            query, tap("k_cache", key), tap("v_cache", value), mask, is_causal=mask is None, enable_gqa=True
        )
        hidden = hidden + project("self_attn.o_proj", attended.transpose(1, 2).flatten(2))
        normed = self._norm(hidden, weights["post_attention_layernorm.weight"])
        gate = functional.silu(project("mlp.gate_proj", normed), inplace=True)
        return hidden + project("mlp.down_proj", gate.mul_(project("mlp.up_proj", normed)))

    def _norm(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(hidden, weight.shape, weight, self.config["rms_norm_eps"])

    def _rotate(self, *heads: torch.Tensor) -> list[torch.Tensor]:
        angles = torch.outer(torch.arange(heads[0].shape[2]), self._frequencies).to(self.device)
        cos, sin = angles.cos() * self._amplitude, angles.sin() * self._amplitude
        halves = [each.chunk(2, dim=-1) for each in heads]
        return [torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1) for low, high in halves]

    def _window_mask(self, index: int, tokens: int) -> torch.Tensor | None:
        config = self.config
        slides = config["model_type"] == "mistral"
        kinds = config.get("layer_types")
        if (slides and kinds) or (config["model_type"] in ("qwen2", "qwen3") and config.get("use_sliding_window")):
            slides = kinds[index] == "sliding_attention" if kinds else index >= config.get("max_window_layers", 28)
        window = config.get("sliding_window") if slides else None
        if not window or window >= tokens:
            return None
        return torch.ones(tokens, tokens, dtype=torch.bool, device=self.device).tril().triu(1 - window)

    def losses(self, hidden: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        """The cross-entropy of each token but a window's first. The output layer is read in blocks, to save memory."""
        states = self._norm(hidden[:, :-1].to(self.device), self.read("model.norm.weight")).flatten(0, 1)
        targets = windows[:, 1:].flatten().to(self.device)
        total, chosen = torch.full_like(states[:, 0], -math.inf), torch.zeros_like(states[:, 0])
        head = self.tensors[self.head_name]
        rows_at_once = max(64, (4 << 20) // len(states))
        for box, block in head.blocks(rows_at_once * head.shape[1] * head.dtype.itemsize):
            logits = functional.linear(states, block.to(self.device, torch.float32))
            total = torch.logaddexp(total, logits.logsumexp(dim=1))
            columns = targets - box.offset[0]
            here = (columns >= 0) & (columns < len(block))
            chosen[here] = logits[here, columns[here]]
        return (total - chosen).view(len(windows), -1).cpu()


def _device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if name is not None and str(name) not in choices:
        raise CheckpointError(f"There is no device {name!r} here. Choose from {some(choices, 20)}.")
    return torch.device(name or choices[0])


def _rope(config: Mapping[str, Any]) -> tuple[torch.Tensor, float]:
    """The angle by which RoPE turns each pair of channels per position, and the factor that scales the result."""
    scaling, base, size = config.get("rope_scaling") or {}, config["rope_theta"], config["head_dim"]
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind not in _ROPE_KINDS:
        raise CheckpointError(f"The RoPE scaling {kind!r} is not one of {some(_ROPE_KINDS)}.")
    pairs = torch.arange(size // 2)
    frequencies = 1 / base ** (2 * pairs / size)
    if kind in ("default", "dynamic"):  # dynamic scaling starts past the context length, where no window reaches
        return frequencies, 1.0
    try:
        factor, amplitude = scaling["factor"], 1.0
        context = scaling.get("original_max_position_embeddings") or config["max_position_embeddings"]
        # Pairs that turn many times within the original context keep their speed; slow ones are slowed by `factor`.
        kept = torch.zeros(len(pairs))
        if kind == "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = (context * frequencies / (2 * math.pi) - low) / (high - low)
        elif kind == "yarn":
            turns = (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
            first, last = (size * math.log(context / (2 * math.pi * each), base) / 2 for each in turns)
            if scaling.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, size - 1)
            kept = 1 - (pairs - first) / max(last - first, 1e-3)
            weights = (scaling.get("mscale") or 0, scaling.get("mscale_all_dim") or 0)
            above, below = (1 + 0.1 * each * math.log(max(factor, 1)) for each in (weights if all(weights) else (1, 0)))
            amplitude = scaling.get("attention_factor") or above / below
        return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1)), amplitude
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"The config's {kind} RoPE scaling has a missing or bad field: {error}.") from error
