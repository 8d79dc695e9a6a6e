"""How well a model predicts a text, with the activations of a quantized one rounded as its runtime would round them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, warn
from shardbook.models import opening
from shardbook.models.tokenizer import has_vocabulary, token_ids_differ
from shardbook.storage.location import PathLike
from shardbook.tensors import finish_checks
from shardbook.tools.convert.translation import as_hf
from shardbook.tools.quantize.decoder import Decoder
from shardbook.tools.quantize.runtime import is_simulated, runtime_of
from shardbook.tools.quantize.windows import DEFAULT_SAMPLES, read_windows


@dataclass(frozen=True)
class PerplexityReport:
    """What `perplexity` measured. The last two fields are None without a baseline."""

    windows: int
    #: The tokens that were predicted: all but the first of each window.
    tokens: int
    perplexity: float
    baseline_perplexity: float | None = None
    ratio: float | None = None

    def __str__(self) -> str:
        text = f"Perplexity {self.perplexity:.4f} over {self.tokens:,} tokens in {self.windows} window(s)."
        if self.ratio is None:
            return text
        return f"{text}\nThe baseline's is {self.baseline_perplexity:.4f}, so the ratio is {self.ratio:.4f}."


def perplexity(
    path: PathLike,
    *,
    text: PathLike,
    baseline: PathLike | None = None,
    samples: int = DEFAULT_SAMPLES,
    sequence_length: int | None = None,
    tokenizer: PathLike | None = None,
    config: PathLike | None = None,
    device: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> PerplexityReport:
    """Measure the perplexity of a Llama, Mistral, Qwen2 or Qwen3 checkpoint of any format, one layer at a time.

    For a ``.qnemo`` or a compressed-tensors folder, activations and the KV cache are quantized as at run time. All else
    is float32.

    Args:
        path: The checkpoint to measure.
        text: A file of plain text, or of JSON Lines that each have ``text`` or ``input_ids``.
        baseline: A checkpoint to measure on the same tokens, usually the one that ``path`` was quantized from.
        samples: The most windows of the text to use.
        sequence_length: The tokens in a window: 512, or the model's context if that is shorter.
        tokenizer: A tokenizer file or folder, in place of the checkpoint's own.
        config: A Hugging Face ``config.json``, for a checkpoint that does not record its architecture.
        device: Where to run: a GPU if there is one.
        progress: Called with the number of layers done, and their total.
    """
    models = [_open(each, config, tokenizer, device) for each in (path, baseline) if each is not None]
    decoders = [decoder for _, decoder in models]
    limits = {key: min(each.config[key] for each in decoders) for key in ("vocab_size", "max_position_embeddings")}
    own, other = dict(decoders[0].artifacts), dict(decoders[-1].artifacts)
    if difference := token_ids_differ(own, other):
        warn(f"{difference} Both models are given the first one's ids, so the ratio may mean nothing.")
    windows = read_windows(text, own if has_vocabulary(own) else other, limits, samples, sequence_length)

    results, done = [], 0
    runtimes = [runtime_of(stored, decoder) for stored, decoder in models]
    for (stored, decoder), runtime in zip(models, runtimes, strict=True):
        hidden = decoder.embed(windows)
        for index in range(decoder.layers):
            weights = decoder.read_layer(index)
            decoder.run_layer(index, weights, hidden, runtime(index, weights))
            done += 1
            if progress:
                progress(done, sum(each.layers for each in decoders))
        result = decoder.losses(hidden, windows).double().mean().exp().item()
        finish_checks(decoder.tensors.values())
        if not math.isfinite(result):
            raise CheckpointError(f"{stored.location} gives NaN or Inf on this text. Check it with `shardbook verify`.")
        results.append(result)
    ratio = [results[0] / results[1]] if baseline is not None else []
    return PerplexityReport(len(windows), windows[:, 1:].numel(), *results, *ratio)


def _open(
    path: PathLike, config: PathLike | None, tokenizer: PathLike | None, device: str | None
) -> tuple[Checkpoint, Decoder]:
    stored = opening.lazily(path)
    if is_simulated(stored):  # it has an architecture of its own, so `config` is for the other one
        return stored, Decoder(as_hf(stored, tokenizer=tokenizer, dtype=torch.float32), device)
    return stored, Decoder(as_hf(stored, config, tokenizer), device)
