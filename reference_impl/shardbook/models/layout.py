"""Fit a GPT to a tensor- and pipeline-parallel size."""

import math
from collections.abc import Mapping
from typing import Any

from shardbook.errors import CheckpointError, some
from shardbook.models.ledger import Ledger
from shardbook.models.megatron import EMBEDDING, count_layers
from shardbook.models.model import Model


def padded_rows(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _divisors(number: int) -> str:
    return some((each for each in range(1, min(number, 1024) + 1) if number % each == 0), 12)


def check_parallel_sizes(model: Model, tp: int, pp: int) -> None:
    """Refuse sizes that would cut through a KV group, an MLP channel or a layer."""
    groups, channels = model.settings["num_query_groups"], model.settings["ffn_hidden_size"]
    for count, unit, ending in (
        (groups, "KV groups", "linear_qkv.weight"),
        (channels, "channels", "linear_fc1.weight"),
    ):
        if count % tp:
            name = next((name for name in model.weights if name.endswith(ending)), ending)
            raise CheckpointError(
                f"TP={tp} cannot split {name}, which has {count} {unit}. "
                f"TP may be {_divisors(math.gcd(groups, channels))}."
            )
    if (layers := count_layers(model.weights)) % pp:
        raise CheckpointError(f"PP={pp} cannot split {layers} layers evenly. PP may be {_divisors(layers)}.")


def nemo_layout(
    model: Model, config: Mapping[str, Any], tokens: int | None, tp: int, pp: int, ledger: Ledger
) -> tuple[int, dict[str, Any]]:
    """The rows that the embedding must have in a .nemo at `tp` and `pp`, and the config fields that say so."""
    check_parallel_sizes(model, tp, pp)
    size, stored = model.settings["vocab_size"], model.weights[EMBEDDING].shape[0]
    multiple = config.get("make_vocab_size_divisible_by")
    if type(multiple) is not int or multiple < 1 or stored % multiple:
        multiple = math.gcd(size, 128)  # as NeMo's own converters choose it: no padding at TP=1
    if size == stored and size % tp == 0:
        multiple = math.gcd(multiple, size // tp)  # it splits as it is, so it gets no padding
    rows = padded_rows(size, multiple * tp)
    changes: dict[str, Any] = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "make_vocab_size_divisible_by": multiple,
    }
    # NeMo works the rows out from the tokenizer. Where that would go wrong, it has to be told.
    if config.get("override_vocab_size") or tokens != size:
        changes["override_vocab_size"] = rows
        if rows != size:
            changes["unpadded_vocab_size"] = size
    unused = {"virtual_pipeline_model_parallel_size": None, "expert_model_parallel_size": 1}
    changes |= {name: value for name, value in unused.items() if name in config}
    if rows != stored:
        ledger.note(f"The vocabulary has {size:,} tokens, and its {stored:,} rows became {rows:,} for TP={tp}.")
    return rows, changes
