"""The output for TensorRT-LLM's engine builder: a ``.qnemo``, laid out as NVIDIA ModelOpt exports it."""

import importlib.metadata
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint, Dialect, Parallel
from shardbook.errors import CheckpointError, warn
from shardbook.formats import qnemo
from shardbook.formats.yaml_config import yaml_bytes
from shardbook.models import tensorrt_llm as trt
from shardbook.models.codes import CODE_RANGE, stored_codes
from shardbook.models.dialects import trtllm
from shardbook.models.tokenizer.contents import SENTENCEPIECE, has_vocabulary
from shardbook.models.tokenizer.nemo import why_nemo_differs
from shardbook.storage.location import File, MemoryFile
from shardbook.tensors import LazyTensor, resized
from shardbook.tools.quantize.decoder import Decoder, Weights
from shardbook.tools.quantize.layout import DEFAULT_GROUP_SIZE, Layout, Plan, QuantizedLayer

_KERNEL_GROUP_SIZES = (64, 128)
_NOT_LEGACY = {"sentencepiece_legacy": False}  # NeMo's legacy tokenizer does not know its end-of-sequence id


class QnemoLayout(Layout):
    format = qnemo.FORMAT
    linears = trt.LINEARS
    folds = False

    def __init__(self, decoder: Decoder, plan: Plan, source: Checkpoint, is_tokenizer_replaced: bool) -> None:
        super().__init__(decoder, plan)
        self.config = trt.config_from_hf(
            decoder.config, plan.dtype, plan.scheme, plan.group_size, plan.kv_cache, plan.tp, plan.pp
        )
        self.model = trt.Architecture.of(self.config)
        _check_layout(self.model)
        self.artifacts = _tokenizer_artifacts(source, decoder.artifacts, is_tokenizer_replaced)

    def layer_tensors(self, index: int, layer: QuantizedLayer) -> Weights:
        scheme, others = self.plan.scheme, layer.others
        stored = {f"{ours}.weight": self.cast(others[f"{theirs}.weight"]) for ours, theirs in self.model.norms.items()}
        for linear, matrix in layer.matrices.items():
            steps = matrix.steps if scheme.weights == "int4" else matrix.steps.flatten()
            tensors = {"weight": stored_codes(matrix.codes, scheme.weights), trt.WEIGHT_STEP: steps}
            if scheme.smooths:
                tensors[trt.SMOOTHING] = matrix.smoothing.to(self.plan.dtype)
            if matrix.input_step is not None:
                tensors[trt.INPUT_STEP] = matrix.input_step.reshape(1)
            if biases := [others[f"{name}.bias"] for name in trt.LINEARS[linear] if f"{name}.bias" in others]:
                tensors["bias"] = self.cast(torch.cat(biases))
            stored |= {f"{linear}.{suffix}": tensor for suffix, tensor in tensors.items()}
        if layer.cache_peaks:
            # ModelOpt never lets this step fall below 1, which costs nothing unless keys and values are tiny.
            key, value = (max(1.0, peak / CODE_RANGE["fp8"][1]) for peak in layer.cache_peaks)
            stored |= zip(trt.KV_STEPS, (torch.tensor([step]) for step in (max(key, value), key, value)), strict=True)
        return {trt.layer_prefix(index) + name: tensor for name, tensor in stored.items()}

    def checkpoint(self, layers: Mapping[str, LazyTensor]) -> Checkpoint:
        tensors = dict(layers)
        for ours, theirs in {**trt.OUTSIDE_LAYERS, trt.HEAD: self.decoder.head_name}.items():
            tensor = self.unquantized(theirs)
            tensors[ours] = resized(tensor, 0, self.model.vocabulary) if tensor.ndim == 2 else tensor
        config = {"producer": {"name": "shardbook", "version": _version()}, **self.config}
        whole = Checkpoint(
            self.format.name, tensors, config=config, artifacts=self.artifacts, dialect=self.format.dialect
        )
        return trtllm.split(whole, Parallel(self.plan.tp, self.plan.pp))

    def notes(self) -> Iterator[str]:
        hf_config, model = self.decoder.config, self.model
        if hf_config.get("tie_word_embeddings"):
            yield "The tied embedding is stored twice, the second time as lm_head."
        if model.vocabulary != hf_config["vocab_size"]:
            sizes = f"from {hf_config['vocab_size']} to {model.vocabulary}"
            yield f"As in ModelOpt's INT4 exports, rows of zeros pad the vocabulary {sizes}."
        if model.group_size not in (1, *_KERNEL_GROUP_SIZES):
            yield f"TensorRT-LLM's INT4 kernels take groups of 64 or 128, not {model.group_size}."
        if model.scheme is trt.SCHEMES["int8_wo"]:
            yield "By its source, TensorRT-LLM builds no engine from int8_wo in this layout. To serve it, use --to hf."


def _check_layout(model: trt.Architecture) -> None:
    """Refuse a layout that cannot work, and name the nearest ones that can."""
    flaw = model.layout_flaw()
    if flaw is None:
        return
    candidates = {
        "pp": range(1, model.layers + 1),
        "group_size": (128, 64, 32, 16, 8) if model.group_size > 1 else (),
        "tp": range(1, model.heads + 1),
    }

    def works(**changes: Any) -> bool:
        return not replace(model, **changes).layout_flaw()

    remedies = []
    for field, values in candidates.items():
        if working := [value for value in values if works(**{field: value})]:
            nearest = min(working, key=lambda value: abs(math.log(value / getattr(model, field))))
            remedies.append(f"--{field.replace('_', '-')} {nearest}")
    if not remedies:
        group = math.gcd(model.hidden, model.intermediate, model.heads * model.head_size, DEFAULT_GROUP_SIZE)
        if works(tp=1, pp=1, group_size=group if model.group_size > 1 else 1):
            remedies.append("--tp 1 --pp 1" + (f" --group-size {group}" if model.group_size > 1 else ""))
    raise CheckpointError(f"Cannot quantize this way: {flaw}. Try {' or '.join(remedies) or 'another algorithm'}.")


def _tokenizer_artifacts(source: Checkpoint, hf_files: Mapping[str, File], is_replaced: bool) -> dict[str, File]:
    """The tokenizer's files, and the tokenizer_config.yaml from which NeMo's exporter builds the tokenizer.

    That file can name only a SentencePiece model or a tokenizer on the hub. Where neither gives the same ids it is
    left out, and the exporter of NeMo 2.3 then opens the other files with transformers.
    """
    files = dict(hf_files)
    original = source.config.get("tokenizer") if source.dialect in (Dialect.NEMO, Dialect.LIGHTNING) else None
    original = original if isinstance(original, dict) else {}
    section: dict[str, Any] = dict.fromkeys(("library", "type", *qnemo.TOKENIZER_FILES))
    if SENTENCEPIECE in files and not why_nemo_differs(files):
        section |= {"library": "sentencepiece", "model": SENTENCEPIECE}
        section = original | section if original.get("library") == "sentencepiece" else section | _NOT_LEGACY
    elif original.get("library") == "huggingface" and original.get("type") and not is_replaced:
        section = original | section | {"library": "huggingface", "type": original["type"]}
    else:
        if not has_vocabulary(files):
            warn("The checkpoint has no tokenizer, so the .qnemo has none either. Pass --tokenizer to add one.")
        return files
    return {**files, qnemo.TOKENIZER_CONFIG: MemoryFile(qnemo.TOKENIZER_CONFIG, yaml_bytes(section))}


def _version() -> str:
    try:
        return importlib.metadata.version("shardbook")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        return "unknown"
