"""The steps that conversions share: real values, the dtype, and the model behind the names."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint, Objects
from shardbook.errors import CheckpointError, warn
from shardbook.formats import qnemo
from shardbook.formats.torchfile.state_dicts import MODULE_VERSIONS
from shardbook.geometry import Box
from shardbook.models import megatron, quantized
from shardbook.models import tokenizer as tokenizer_files
from shardbook.models.config import dtype_fields, find_family, with_defaults
from shardbook.models.ledger import Ledger
from shardbook.models.model import (
    Model,
    check_against_table,
    export,
    from_hf,
    from_megatron,
    tidy_hf,
)
from shardbook.models.optimizer import is_optimizer_state, without_optimizer
from shardbook.storage.location import PathLike
from shardbook.tensors import Computed, LazyTensor, dtype_name

#: Where a NeMo config keeps the config.json that it was made from, so that the way back loses nothing.
KEPT_CONFIG = "hf_config"
PRECISIONS = {torch.float16: 16, torch.bfloat16: "bf16"}


def _narrowed(name: str, tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """`tensor.to(dtype)`, refusing a value that would overflow."""
    if torch.finfo(dtype).max > torch.finfo(tensor.dtype).max / 2:
        return tensor.to(dtype)

    def compute(box: Box) -> torch.Tensor:
        values = tensor.read_box(box)
        result = values.to(dtype)
        if not torch.stack(result.aminmax()).isfinite().all() and (result.isinf() & values.isfinite()).any():
            raise CheckpointError(f"{name} has values too large for {dtype_name(dtype)}. Choose a wider --dtype.")
        return result

    return Computed(tensor.shape, dtype, compute, [tensor])


@dataclass(frozen=True)
class Job:
    """The options of one conversion, and its steps."""

    ledger: Ledger
    config: dict[str, Any] = field(default_factory=dict)
    tokenizer: PathLike | None = None
    dtype: torch.dtype | None = None
    tp: int | None = None
    pp: int | None = None

    def base_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The Hugging Face config that was given, or else that travels with the checkpoint."""
        candidates = (self.config, checkpoint.config.get(KEPT_CONFIG), checkpoint.config)
        return next((each for each in candidates if isinstance(each, dict) and "model_type" in each), {})

    def is_hf_model(self, checkpoint: Checkpoint) -> bool:
        """Whether the weights have Hugging Face's names, and are to be given Megatron's."""
        if megatron.is_gpt(checkpoint.tensors):
            return False
        return checkpoint.format == "hf" or bool(self.config and checkpoint.format != "zero")

    def real_values(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.format == "qnemo":
            self.ledger.drop((name for name in checkpoint.tensors if "scaling_factor" in name), quantized.APPLIED)
            return qnemo.dequantized(checkpoint, self.dtype)
        if self.config and quantized.quantized_names(checkpoint):
            checkpoint = replace(checkpoint, config=checkpoint.config | self.config)
        return quantized.dequantized(checkpoint, self.dtype, self.ledger)

    def cast(self, checkpoint: Checkpoint) -> Checkpoint:
        """Cast the weights. Optimizer state keeps its precision, and tied weights stay one tensor."""
        if self.dtype is None:
            return checkpoint
        tensors, done = dict(checkpoint.tensors), dict[int, LazyTensor]()
        for name, tensor in checkpoint.tensors.items():
            if not tensor.dtype.is_floating_point or is_optimizer_state(name):
                continue
            if tensor.dtype.itemsize == 1:
                self.ledger.note("FP8 tensors were not cast, since there are no scales to give them their values.")
            else:
                tensors[name] = done.setdefault(id(tensor), _narrowed(name, tensor, self.dtype))
        config = checkpoint.config
        if "model_type" in config:
            config = self.ledger.update(config, dtype_fields(config, self.dtype))
        elif "precision" in config:
            config = self.ledger.update(config, {"precision": PRECISIONS.get(self.dtype, 32)})
        return replace(checkpoint, tensors=tensors, config=config)

    def weights_only(self, checkpoint: Checkpoint, target: str, keep_extra_state: bool = True) -> Checkpoint:
        """Drop the training state. `common` is only entered as dropped: Megatron's arguments are yet to be read."""
        checkpoint = without_optimizer(checkpoint, self.ledger, f"optimizer state, which {target} does not hold")
        entries = checkpoint.objects.entries
        kept = {name: each for name, each in entries.items() if keep_extra_state and "_extra_state" in name}
        state = [name for name in (*entries, *checkpoint.common) if name not in kept and name != MODULE_VERSIONS]
        self.ledger.drop(state, f"training state, which {target} does not hold")
        return replace(checkpoint, objects=Objects(kept))

    def model(self, checkpoint: Checkpoint) -> tuple[Model, tokenizer_files.Files]:
        """The GPT in a checkpoint that has no optimizer, and its tokenizer."""
        if megatron.is_gpt(checkpoint.tensors):
            files = tokenizer_files.files_of(checkpoint, self.tokenizer, self.ledger)
            tokens = tokenizer_files.token_count(files)
            model = from_megatron(checkpoint, self.base_config(checkpoint), tokens, self.ledger)
        else:
            checkpoint = self.hf_names(checkpoint)
            model, files = from_hf(checkpoint), tokenizer_files.files_of(checkpoint, None, self.ledger)
            tokens = None if self.tokenizer is None else tokenizer_files.token_count(files)
        if tokens and tokens > model.settings["vocab_size"]:
            warn(f"The tokenizer has {tokens:,} tokens, but the model only {model.settings['vocab_size']:,}.")
        return model, files

    def hf_names(self, checkpoint: Checkpoint) -> Checkpoint:
        is_gpt = megatron.is_gpt(checkpoint.tensors)
        checkpoint = self.weights_only(checkpoint, "a Hugging Face folder", keep_extra_state=is_gpt)
        if is_gpt:
            model, files = self.model(checkpoint)
            tensors, config = export(model, self.ledger)
            generated, ids = tokenizer_files.hf_settings(files)
            result = replace(checkpoint, tensors=tensors, config=ids | config, artifacts=files | generated)
        else:
            result = self._already_hf(checkpoint)
        return replace(result, format="hf", common={}, objects=Objects(), details={})

    def _already_hf(self, checkpoint: Checkpoint) -> Checkpoint:
        config = self.base_config(checkpoint) or (checkpoint.config if checkpoint.format == "hf" else {})
        if not config:
            raise CheckpointError(
                f"{checkpoint.location} is not a Megatron GPT, and has no Hugging Face config. If its weights have "
                "Hugging Face's names, give the config.json with --config. Otherwise convert --to safetensors."
            )
        artifacts = dict(checkpoint.artifacts) if checkpoint.format == "hf" else {}
        if self.tokenizer is not None or not artifacts:
            own = tokenizer_files.files_of(checkpoint, None, Ledger())
            artifacts = {name: file for name, file in artifacts.items() if name not in own}
            artifacts |= tokenizer_files.files_of(checkpoint, self.tokenizer, self.ledger)
            artifacts |= tokenizer_files.hf_settings(artifacts)[0]
        is_quantized = bool(quantized.quantized_names(checkpoint))
        if not is_quantized:
            config = {name: value for name, value in config.items() if name != "quantization_config"}
            floats = [each for each in checkpoint.tensors.values() if each.dtype.is_floating_point]
            if floats and (self.config or checkpoint.format != "hf"):
                config = self.ledger.update(config, dtype_fields(config, max(floats, key=lambda t: t.numel).dtype))
        result = replace(checkpoint, config=config, artifacts=artifacts)
        if find_family(config):
            result = tidy_hf(result, bool(with_defaults(config).get("tie_word_embeddings")), self.ledger)
        if (self.config or checkpoint.format != "hf") and not is_quantized:
            check_against_table(result, self.ledger)
        return result
