"""The files of a tokenizer, under Hugging Face's names, and the tokens that they list."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from shardbook import limits
from shardbook.errors import CheckpointError, parsing, some
from shardbook.storage.location import File, MemoryFile, PathLike, locate

Files = dict[str, File]
SENTENCEPIECE, FAST, VOCAB, MERGES, WORDS = "tokenizer.model", "tokenizer.json", "vocab.json", "merges.txt", "vocab.txt"
SETTINGS, SPECIAL, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
GENERATION = "generation_config.json"
#: Each kind of tokenizer is known by the file that holds its vocabulary. Of several, the first one counts.
KINDS = (FAST, SENTENCEPIECE, VOCAB, WORDS)
KNOWN = (*KINDS, MERGES, SETTINGS, SPECIAL, ADDED, "chat_template.jinja", GENERATION)
END_OF_TEXT = "<|endoftext|>"


def kind_of(files: Mapping[str, File]) -> str | None:
    return next((name for name in KINDS if name in files), None)


def has_vocabulary(files: Mapping[str, File]) -> bool:
    return kind_of(files) is not None


def json_in(files: Mapping[str, File], name: str) -> dict[str, Any]:
    return files[name].read_json() if name in files else {}


def json_files(contents: Mapping[str, Any]) -> Files:
    return {name: MemoryFile(name, json.dumps(value, indent=2).encode()) for name, value in contents.items() if value}


def given_files(path: PathLike) -> Files:
    """The files that ``--tokenizer`` names: a folder, or one file with its companions."""
    location = locate(path)
    if not location.exists():
        raise CheckpointError(f"The tokenizer {location} does not exist. Give a local file or folder.")
    folder = location if location.is_dir() else location.parent
    files = {name: (folder / name).file() for name in KNOWN if (folder / name).is_file()}
    if location.is_file() and location.name not in files:
        file = location.file()
        file.refuse_lfs_pointer()
        if location.name.endswith(".json"):
            files = {FAST if isinstance(file.read_json().get("model"), dict) else VOCAB: file}
        else:
            files = {WORDS if location.name.endswith(".txt") else SENTENCEPIECE: file}
        merges = folder / location.name.replace(VOCAB, MERGES)  # Megatron's are gpt2-vocab.json and gpt2-merges.txt
        if location.name.endswith(VOCAB) and merges.is_file():
            files[MERGES] = merges.file()
    if not has_vocabulary(files):
        raise CheckpointError(f"{location} is not a tokenizer: expected one of {some(KINDS)}.")
    for file in files.values():
        file.refuse_lfs_pointer()
    if token_count(files) is None:
        raise CheckpointError(f"{location} is not a SentencePiece model or a Hugging Face tokenizer, or is damaged.")
    if kind_of(files) == VOCAB and MERGES not in files:
        raise CheckpointError(f"{location} is half of a BPE tokenizer. Put {VOCAB} and {MERGES} in one folder.")
    return files


def sentencepiece_model(file: File) -> Any:
    import sentencepiece

    limits.enforce(f"The size of {file}", file.size, limits.TEXT_BYTES)
    with parsing(file, "a SentencePiece model"):
        return sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes() or b"\0")


def vocabulary(files: Mapping[str, File]) -> dict[str, int]:
    """The id of every token, added ones included. It is empty if there is no tokenizer that can be read."""
    with contextlib.suppress(CheckpointError), parsing("The tokenizer", "a tokenizer"):
        kind = kind_of(files)
        if kind == FAST:
            tokens = files[FAST].read_json()["model"]["vocab"]
            tokens = tokens if isinstance(tokens, dict) else [token for token, _score in tokens]
        elif kind == SENTENCEPIECE:
            model = sentencepiece_model(files[SENTENCEPIECE])
            tokens = model.id_to_piece(list(range(len(model))))
        elif kind == VOCAB:
            tokens = files[VOCAB].read_json()
        else:
            tokens = files[WORDS].read_text().removesuffix("\n").replace("\r", "").split("\n")
        ids = tokens if isinstance(tokens, dict) else {token: number for number, token in enumerate(tokens)}
        return {token: int(number) for token, number in (ids | added_tokens(files)).items()}
    return {}


def added_tokens(files: Mapping[str, File]) -> dict[str, int]:
    """The tokens that are picked out of a text whole, before the rest of it is split."""
    listed = json_in(files, SETTINGS).get("added_tokens_decoder", {})
    return (
        json_in(files, ADDED)
        | {token["content"]: int(number) for number, token in listed.items()}
        | {token["content"]: token["id"] for token in json_in(files, FAST).get("added_tokens", ())}
    )


def special_tokens(files: Mapping[str, File]) -> dict[str, str]:
    """The tokens that have a role, by transformers' name for the role, such as ``eos_token``."""
    stated: dict[str, Any] = {}
    if SENTENCEPIECE in files:
        with contextlib.suppress(CheckpointError):  # Llama 3 has another kind of file under this name
            model = sentencepiece_model(files[SENTENCEPIECE])
            ids = {f"{role}_token": getattr(model, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
            stated = {role: model.id_to_piece(number) for role, number in ids.items() if number >= 0}
    elif kind_of(files) == VOCAB and END_OF_TEXT in files[VOCAB].read_json():
        stated = dict.fromkeys(("bos_token", "eos_token"), END_OF_TEXT)
    stated |= json_in(files, SPECIAL) | json_in(files, SETTINGS)
    texts = {role: each.get("content") if isinstance(each, dict) else each for role, each in stated.items()}
    return {role: text for role, text in texts.items() if role.endswith("_token") and isinstance(text, str)}


def token_count(files: Mapping[str, File]) -> int | None:
    """How many tokens the tokenizer has, or None if that cannot be told."""
    ids = vocabulary(files).values()
    return max(ids) + 1 if ids else None


def token_ids_differ(a: Files, b: Files) -> str | None:
    """A sentence about one token that two tokenizers number differently. None if they agree or either is absent."""
    first, second = vocabulary(a), vocabulary(b)
    if not first or not second or first == second:
        return None
    token = next(token for token in first | second if first.get(token) != second.get(token))
    one, other = (f"the id {ids[token]}" if token in ids else "no id" for ids in (first, second))
    return f"The token {token!r} has {one} in the first tokenizer and {other} in the second."
