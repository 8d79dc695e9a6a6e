"""Read the user's text, and cut its token ids into windows of equal length."""

import io
import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch

from shardbook.errors import CheckpointError, parsing, some
from shardbook.models.tokenizer.pipelines import encoder
from shardbook.storage.location import File, PathLike, locate

DEFAULT_SAMPLES, DEFAULT_LENGTH = 64, 512
_MOST_CHARACTERS_PER_TOKEN = 32  # on average; spares tokenizing the part of a long text that will not be used
_MOST_CHARACTERS = 64 << 20

Document = str | list[int]


def read_windows(
    text: PathLike, artifacts: Mapping[str, File], config: Mapping[str, Any], samples: int, length: int | None
) -> torch.Tensor:
    """Up to `samples` windows of `length` tokens, cut in order from the start of a file."""
    context = config["max_position_embeddings"]
    length = min(DEFAULT_LENGTH, context) if length is None else length
    if samples < 1 or not 2 <= length <= context:
        raise CheckpointError(
            f"--samples must be at least 1, and --sequence-length between 2 and the model's context, {context}."
        )
    if not locate(text).is_file():
        raise CheckpointError(f"{locate(text)} is not a file. Give a file of plain text or of JSON Lines.")
    file = locate(text).file()
    tokenizer = cache(lambda: encoder(artifacts))  # token ids need none
    stream: list[int] = []
    opening: list[int] = []
    for document in _documents(file):
        if isinstance(document, str):
            opening = tokenizer().opening
            tokens = tokenizer().encode(document[: samples * length * _MOST_CHARACTERS_PER_TOKEN])
            document = opening + tokens if stream else tokens
        stream += document
        if len(stream) >= samples * length:
            break
    if len(stream) < 2:
        raise CheckpointError(f"{file} holds no text, or only one token.")
    width = min(length - len(opening), len(stream))
    stream = stream[: min(samples, len(stream) // width) * width]
    if stray := next((token for token in opening + stream if not 0 <= token < config["vocab_size"]), 0):
        raise CheckpointError(
            f"{file} gives the token {stray}, but the model has {config['vocab_size']} tokens. "
            "Pass the model's own tokenizer with --tokenizer."
        )
    # Models treat their first token specially, so each window opens as a prompt would.
    return torch.tensor([opening + stream[start : start + width] for start in range(0, len(stream), width)])


def _beginning(file: File) -> str:
    """The file's text, or the whole lines at its start if it is a large corpus."""
    file.refuse_lfs_pointer()
    if b"\0\0\0" in file.head(1024) or file.head(2) == b"\x1f\x8b":
        raise CheckpointError(f"{file} is not text. Give plain text or JSON Lines, unpacked if it is compressed.")
    with parsing(file, "UTF-8 text"), io.TextIOWrapper(file.stream(), json.detect_encoding(file.head(4))) as stream:
        text = stream.read(_MOST_CHARACTERS)
        return (text.rpartition("\n")[0] or text) if stream.read(1) else text


def _documents(file: File) -> Iterator[Document]:
    """The records of a JSON or JSON Lines file, or else the whole text as one document."""
    text = _beginning(file)
    whole = _parsed(text)
    first_line = text.lstrip().partition("\n")[0]
    if isinstance(whole, dict | list):
        for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield _document(record, f"Record {number} of {file}")
    elif file.label.lower().endswith((".jsonl", ".ndjson", ".json")) or isinstance(_parsed(first_line), dict):
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield _document(_parsed(line), f"Line {number} of {file}")
    elif text.strip():
        yield text


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _document(record: object, where: str) -> Document:
    if isinstance(record, dict):
        content = record.get("text", record.get("input_ids"))
        found = f"has the keys {some(record)}" if record else "is empty"
        found = "holds something else there" if record.keys() & {"text", "input_ids"} else found
    else:
        content, found = record, "is not valid JSON" if record is None else "is not an object"
    if isinstance(content, str):
        return content.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    if isinstance(content, list) and all(type(token) is int for token in content):
        return content
    raise CheckpointError(f'{where} {found}. Write {{"text": "..."}} or {{"input_ids": [1, 2, ...]}} on each line.')
