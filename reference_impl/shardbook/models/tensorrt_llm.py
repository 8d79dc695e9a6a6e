"""TensorRT-LLM's view of a Llama-style model: its config, its tensors, and how ranks share each of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.geometry import Shape
from shardbook.tensors import LazyTensor, dtype_name

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

#: The linear layers of a block, and the Hugging Face projections whose rows each holds. Mind `fc` and `gate`.
LINEARS = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.dense": ("self_attn.o_proj",),
    "mlp.fc": ("mlp.gate_proj",),
    "mlp.gate": ("mlp.up_proj",),
    "mlp.proj": ("mlp.down_proj",),
}
_NORMS = {"input_layernorm": "input_layernorm", "post_layernorm": "post_attention_layernorm"}
_HEAD_NORMS = {"attention.q_layernorm": "self_attn.q_norm", "attention.k_layernorm": "self_attn.k_norm"}
EMBEDDING, FINAL_NORM, HEAD = "transformer.vocab_embedding.weight", "transformer.ln_f.weight", "lm_head.weight"
OUTSIDE_LAYERS = {EMBEDDING: "model.embed_tokens.weight", FINAL_NORM: "model.norm.weight", HEAD: HEAD}

WEIGHT_STEP, INPUT_STEP, SMOOTHING = "weights_scaling_factor", "activation_scaling_factor", "prequant_scaling_factor"
SECOND_WEIGHT_STEP = "weights_scaling_factor_2"
KV_STEPS = tuple(f"attention.{part}_cache_scaling_factor" for part in ("kv", "k", "v"))

_RENAMED = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "hidden_act": "hidden_act",
    "max_position_embeddings": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_theta",
    "rotary_scaling": "rope_scaling",
}
#: Settings that change the answers but that ModelOpt's config has no field for. They keep Hugging Face's names.
_CARRIED = (
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


class Scheme(NamedTuple):
    """One value of ``quant_algo``: how weights and inputs are rounded, and whether the inputs are smoothed first."""

    quant_algo: str
    weights: str
    inputs: str | None
    smooths: bool


SCHEMES = {
    "fp8": Scheme("FP8", "fp8", "fp8", False),
    "int8_sq": Scheme("W8A8_SQ_PER_CHANNEL", "int8", "int8", True),
    "int4_awq": Scheme("W4A16_AWQ", "int4", None, True),
    "int8_wo": Scheme("W8A16", "int8", None, False),
    "w4a8_awq": Scheme("W4A8_AWQ", "int4", "fp8", True),
}


class Section(NamedTuple):
    """A stretch of an axis that is cut into equal parts. With fewer parts than ranks, neighbours hold copies."""

    length: int
    parts: int

    @property
    def part_length(self) -> int:
        return -(-self.length // self.parts)  # only a vocabulary needs rounding up


class SplitTensor(NamedTuple):
    """A tensor of the whole model. Each rank holds one part of each section of `axis`, one after another."""

    shape: Shape
    axis: int
    sections: tuple[Section, ...]
    optional: bool = False

    @classmethod
    def copied(cls, *shape: int, optional: bool = False) -> "SplitTensor":
        return cls(shape, 0, (Section(shape[0], 1),), optional)

    @property
    def rank_shape(self) -> Shape:
        length = sum(section.part_length for section in self.sections)
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])


@dataclass(frozen=True)
class Architecture:
    """The fields of config.json that decide which tensors exist, checked."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    dtype: torch.dtype
    tp: int
    pp: int
    scheme: Scheme | None
    group_size: int
    kv_cache: str | None
    embedding_axis: int | None
    tied: bool
    #: The norms of a layer, with the name of each in Hugging Face's model.
    norms: Mapping[str, str]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Architecture":
        _choice(config, "architecture", ARCHITECTURES.values())
        mapping, quantization = config.get("mapping") or {}, config.get("quantization") or {}
        schemes = {scheme.quant_algo: scheme for scheme in SCHEMES.values()}
        scheme = schemes.get(_choice(quantization, "quant_algo", (None, *schemes)))
        if quantization.get("has_zero_point"):
            raise CheckpointError("config.json sets has_zero_point, and only symmetric quantization is supported.")
        kv_cache = _choice(quantization, "kv_cache_quant_algo", (None, "FP8", "INT8"))
        hidden, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
        tp, pp = _count(mapping, "tp_size", 1), _count(mapping, "pp_size", 1)
        if _count(mapping, "world_size", tp * pp) != tp * pp:
            raise DamagedCheckpointError(f"config.json has world_size {mapping['world_size']}, not TP {tp} x PP {pp}.")
        embedding_axis = 1 if config.get("embedding_sharding_dim") else 0
        return cls(
            layers=_count(config, "num_hidden_layers"),
            hidden=hidden,
            intermediate=_count(config, "intermediate_size", 4 * hidden),
            heads=heads,
            kv_heads=_count(config, "num_key_value_heads", heads),
            head_size=_count(config, "head_size", hidden // heads),
            vocabulary=_count(config, "vocab_size"),
            dtype=DTYPES[_choice(config, "dtype", DTYPES)],
            tp=tp,
            pp=pp,
            scheme=scheme,
            group_size=_count(quantization, "group_size") if scheme and scheme.weights == "int4" else 1,
            kv_cache=kv_cache and kv_cache.lower(),
            embedding_axis=embedding_axis if config.get("use_parallel_embedding") else None,
            tied=bool(config.get("share_embedding_table")),
            norms=_NORMS | _HEAD_NORMS if config["architecture"] == ARCHITECTURES["qwen3"] else _NORMS,
        )

    def layout_flaw(self) -> str | None:
        """Why the model cannot be split over its ranks, if it cannot."""
        tp, packed = self.tp, self.scheme is not None and self.scheme.weights == "int4"
        if self.layers % self.pp:
            return f"{self.layers} layers do not divide into PP={self.pp} stages"
        if self.heads % self.kv_heads:
            return f"{self.heads} attention heads cannot share {self.kv_heads} KV heads"
        if self.heads % tp:
            return f"{self.heads} attention heads do not divide over TP={tp} ranks"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"{self.kv_heads} KV heads can be neither divided nor repeated evenly over TP={tp} ranks"
        if self.intermediate % tp:
            return f"the intermediate size {self.intermediate} does not divide over TP={tp} ranks"
        if packed and (self.intermediate // tp % 2 or self.hidden % 2 or self.head_size % 2):
            return f"INT4 packs rows in pairs, and at TP={tp} a rank would hold an odd number of them"
        widths = {
            "attention.qkv": self.hidden,
            "attention.dense": self.heads * self.head_size // tp,
            "mlp.proj": self.intermediate // tp,
        }
        for name, width in widths.items():
            if width % self.group_size:
                return f"at TP={tp} a rank's {name} has {width} inputs, which do not form groups of {self.group_size}"
        return None

    def rows(self, linear: str) -> tuple[Section, ...]:
        """The output rows of a linear layer: one section for each Hugging Face projection."""
        if linear == "attention.qkv":
            key_or_value = Section(self.kv_heads * self.head_size, min(self.tp, self.kv_heads))
            return Section(self.heads * self.head_size, self.tp), key_or_value, key_or_value
        return (Section(self.intermediate, self.tp) if linear in ("mlp.fc", "mlp.gate") else Section(self.hidden, 1),)

    def columns(self, linear: str) -> Section:
        """The input columns of a linear layer."""
        split = {"attention.dense": self.heads * self.head_size, "mlp.proj": self.intermediate}
        return Section(split[linear], self.tp) if linear in split else Section(self.hidden, 1)

    def stage_entries(
        self, stage: int, stored: Mapping[str, LazyTensor], local: bool
    ) -> Iterator[tuple[str, str, SplitTensor]]:
        """Each tensor of a pipeline stage: its name in the model, its name in the stage's files, and its entry.

        `stored` tells which layers are quantized. It has the stage's own layer numbers if `local`.
        """
        table = SplitTensor((self.vocabulary, self.hidden), 0, (Section(self.vocabulary, self.tp),))
        if stage == 0:
            by_columns = SplitTensor(table.shape, 1, (Section(self.hidden, self.tp),))
            by_axis = {0: table, 1: by_columns, None: SplitTensor.copied(*table.shape)}
            yield EMBEDDING, EMBEDDING, by_axis[self.embedding_axis]
        count = self.layers // self.pp
        for index in range(count):
            in_model, in_stage = layer_prefix(stage * count + index), layer_prefix(index)
            for name, entry in self._layer_entries(stored, in_stage if local else in_model):
                yield in_model + name, in_stage + name, entry
        if stage == self.pp - 1:
            yield FINAL_NORM, FINAL_NORM, SplitTensor.copied(self.hidden)
            yield HEAD, HEAD, table._replace(optional=self.tied)

    def _layer_entries(self, stored: Mapping[str, LazyTensor], prefix: str) -> Iterator[tuple[str, SplitTensor]]:
        for norm in self.norms:
            yield f"{norm}.weight", SplitTensor.copied(self.head_size if norm in _HEAD_NORMS else self.hidden)
        for linear in LINEARS:
            # Configs do not reliably list the layers that were left out, so the weight's own dtype decides.
            weight = stored.get(f"{prefix}{linear}.weight")
            scheme = self.scheme if weight is not None and weight.dtype.itemsize == 1 else None
            for suffix, entry in self._linear_entries(self.rows(linear), self.columns(linear), scheme):
                yield f"{linear}.{suffix}", entry
        if self.kv_cache:
            for name in KV_STEPS:
                yield name, SplitTensor.copied(1, optional=name != KV_STEPS[0])

    def _linear_entries(
        self, rows: tuple[Section, ...], columns: Section, scheme: Scheme | None
    ) -> Iterator[tuple[str, SplitTensor]]:
        outputs = sum(section.length for section in rows)
        per_row = SplitTensor((outputs,), 0, rows)

        def matrix(rows_in_one: int, columns_in_one: int) -> SplitTensor:
            shape = (outputs // rows_in_one, columns.length // columns_in_one)
            if columns.parts > 1:
                return SplitTensor(shape, 1, (Section(shape[1], columns.parts),))
            return SplitTensor(shape, 0, tuple(Section(length // rows_in_one, parts) for length, parts in rows))

        yield "weight", matrix(2 if scheme and scheme.weights == "int4" else 1, 1)
        yield "bias", per_row._replace(optional=True)
        if scheme is None:
            return
        steps = {"fp8": SplitTensor.copied(1), "int8": per_row, "int4": matrix(1, self.group_size)}
        yield WEIGHT_STEP, steps[scheme.weights]
        if scheme.inputs:
            yield INPUT_STEP, SplitTensor.copied(1)
        if scheme.smooths:
            yield SMOOTHING, SplitTensor((columns.length,), 0, (columns,))
        if scheme is SCHEMES["w4a8_awq"]:
            yield SECOND_WEIGHT_STEP, SplitTensor.copied(1)


def layer_prefix(index: int) -> str:
    return f"transformer.layers.{index}."


def _count(fields: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = default if fields.get(name) is None else fields[name]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value < 1:
        raise DamagedCheckpointError(f"{name} in config.json should be a positive whole number, and is {value!r}.")
    return value


def _choice(fields: Mapping[str, Any], name: str, choices: Any) -> Any:
    if fields.get(name) not in list(choices):
        known = some(filter(None, choices), 10)
        raise CheckpointError(f"config.json has the {name} {fields.get(name)!r}, which is not one of {known}.")
    return fields.get(name)


def config_from_hf(
    hf: Mapping[str, Any], dtype: torch.dtype, scheme: Scheme, group_size: int, kv_cache: bool, tp: int, pp: int
) -> dict[str, Any]:
    """The config.json that ModelOpt writes, with the settings that it loses. `hf` has its defaults filled in."""
    family = hf["model_type"]
    config = {
        "architecture": ARCHITECTURES[family],
        "decoder": "qwen" if family in ("qwen2", "qwen3") else "llama",
        "dtype": dtype_name(dtype),
        "logits_dtype": "float16",
        **{ours: hf[theirs] for ours, theirs in _RENAMED.items() if hf.get(theirs) is not None},
        "position_embedding_type": "rope_gpt_neox",
        "rotary_pct": 1.0,
        "rmsnorm": True,
        "residual_mlp": False,
        "bias": bool(hf.get("attention_bias")) and family == "llama",
        "lm_head_bias": False,
        "use_parallel_embedding": True,
        "embedding_sharding_dim": 0,
        "share_embedding_table": False,
        "mapping": {"world_size": tp * pp, "tp_size": tp, "pp_size": pp},
        "quantization": {
            "quant_algo": scheme.quant_algo,
            "kv_cache_quant_algo": "FP8" if kv_cache else None,
            "exclude_modules": ["lm_head"],
        },
        **{name: hf[name] for name in _CARRIED if hf.get(name) is not None},
    }
    if scheme.weights == "int4":
        config["quantization"] |= {"group_size": group_size, "has_zero_point": False, "pre_quant_scale": True}
        config["vocab_size"] += -config["vocab_size"] % 64
    if family == "qwen2":
        config |= {"qwen_type": "qwen2", "attn_bias": True}
    elif family == "qwen3":
        if hf.get("attention_bias"):
            raise CheckpointError("TensorRT-LLM's Qwen3 has no bias in o_proj, but attention_bias is set. Use --to hf.")
        config |= {"qwen_type": "qwen3", "attn_bias": False, "mlp_bias": False}
    elif config["bias"] or hf.get("mlp_bias"):
        config |= {"attn_bias": config["bias"], "mlp_bias": bool(hf.get("mlp_bias"))}
    return config


def config_to_hf(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """The Hugging Face config.json of the same model."""
    model = Architecture.of(config)
    _choice({"position_embedding_type": "rope_gpt_neox", **config}, "position_embedding_type", ["rope_gpt_neox"])
    if config.get("rotary_pct", 1.0) != 1.0 or config.get("residual_mlp"):
        raise CheckpointError("A Hugging Face Llama can have neither a rotary_pct below 1 nor a residual_mlp.")
    family = next(family for family, name in ARCHITECTURES.items() if name == config["architecture"])
    hf = {
        "architectures": [config["architecture"]],
        "model_type": family,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        **{theirs: config[ours] for ours, theirs in _RENAMED.items() if config.get(ours) is not None},
        "intermediate_size": model.intermediate,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "tie_word_embeddings": HEAD not in tensors,
        **({"sliding_window": None} if family == "mistral" else {}),  # transformers would assume 4096
        **{name: config[name] for name in _CARRIED if name in config},
    }
    if hf.get("hidden_act") in ("swiglu", "fast-swiglu"):
        hf["hidden_act"] = "silu"
    if family == "llama":
        hf["attention_bias"] = f"{layer_prefix(0)}attention.qkv.bias" in tensors
        hf["mlp_bias"] = f"{layer_prefix(0)}mlp.fc.bias" in tensors
    return hf
