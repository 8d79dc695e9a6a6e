"""The rows that Megatron adds to the embedding and the output layer so that ranks can split them evenly."""

from collections.abc import Mapping

from shardbook.errors import warn
from shardbook.models.keys import EMBEDDING, OUTPUT, TIED_COPY, Tensors, respelled
from shardbook.models.ledger import Ledger
from shardbook.models.record import Fields
from shardbook.models.weights import MismatchError
from shardbook.tensors import LazyTensor, resized

_PER_TOKEN = (EMBEDDING, OUTPUT, TIED_COPY)


def padded_rows(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def with_rows(tensors: Mapping[str, LazyTensor], rows: int) -> Tensors:
    """Megatron weights, in any spelling, with the embedding and the output layer cropped or padded to `rows`."""
    names = (name for name in tensors if "experts." not in name and respelled(name) in _PER_TOKEN)  # most are experts
    changed = {id(tensors[name]): resized(tensors[name], 0, rows) for name in names}
    return {name: changed.get(id(tensor), tensor) for name, tensor in tensors.items()}


def cropped(weights: Tensors, size: int, ledger: Ledger) -> Tensors:
    """The weights without their padding."""
    shape = weights[EMBEDDING].shape
    for name in filter(_PER_TOKEN.__contains__, weights):
        if weights[name].shape != shape:
            raise MismatchError(f"{name} has the shape {weights[name].shape}, unlike the embedding.")
        ledger.drop([f"{name}[{size}:{shape[0]}]"] * (size < shape[0]), "vocabulary padding")
    return with_rows(weights, size)


def true_size(
    weights: Tensors, fields: Fields, recorded: int | None, given: int | None, tokens: int | None, ledger: Ledger
) -> int:
    """How many rows are not padding. In doubt, all: a spare row does less harm than a lost one.

    The sizes are those of the checkpoint's own record, of a Hugging Face config, and of the tokenizer.
    """
    rows = weights[EMBEDDING].shape[0]
    if (stated := recorded or given or 0) > rows:
        raise MismatchError(f"The config has {stated:,} tokens, but the embedding has only {rows:,} rows.")
    size = min(max(stated, tokens or 0, null_tokens(fields)), rows)
    if recorded or null_tokens(fields) or (given and _are_zero_from(weights, size)):
        return size
    # The run may have added tokens, unless its tokenizer is at hand and would have been padded to these rows.
    multiple, tp = fields.get("make_vocab_size_divisible_by", 128), fields.get("tensor_model_parallel_size", 1)
    if tokens and tokens <= rows and type(multiple) is type(tp) is int and rows - size < multiple * tp:
        return size
    if given and size < rows:
        ledger.note(
            f"The config has {given:,} tokens, but the run may have added more, so all {rows:,} rows were kept. "
            "To remove the padding, give the run's tokenizer with --tokenizer."
        )
    return rows


def warn_if_too_small(size: int, tokens: int | None) -> None:
    if tokens and tokens > size:
        warn(f"The tokenizer has {tokens:,} tokens, but the model only {size:,}.")


def null_tokens(fields: Fields) -> int:
    """The size of Megatron-LM's NullTokenizer, which before megatron-core 0.18 added a token of its own."""
    size = fields.get("vocab_size")
    is_null = fields.get("tokenizer_type") == "NullTokenizer" and type(size) is int
    return int(size or 0) + ("null_tokenizer_eod_id" not in fields) if is_null else 0


def _are_zero_from(weights: Tensors, row: int) -> bool:
    tables = [weights[name] for name in _PER_TOKEN if name in weights]
    tails = [table.narrow(0, row, table.shape[0] - row) for table in tables if table.ndim and table.shape[0] > row]
    return not any(block.float().any() for tail in tails for _, block in tail.blocks())
