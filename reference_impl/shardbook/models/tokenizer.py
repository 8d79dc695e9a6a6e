"""A tokenizer's files, between Hugging Face's fixed names and the artifacts that a NeMo config points to."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

from shardbook import limits
from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, parsing, some, warn
from shardbook.models.ledger import Ledger
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import File, MemoryFile, PathLike, locate

Files = dict[str, File]
SENTENCEPIECE, FAST, VOCAB, MERGES, WORDS = "tokenizer.model", "tokenizer.json", "vocab.json", "merges.txt", "vocab.txt"
#: Files that hold a vocabulary, and files that only accompany one.
_VOCABULARIES = (SENTENCEPIECE, FAST, VOCAB, WORDS)
_SETTINGS = "tokenizer_config.json"
_COMPANIONS = (MERGES, _SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_KNOWN = (*_VOCABULARIES, *_COMPANIONS, "generation_config.json")
#: The fields of a NeMo tokenizer section that name a file, and the files that each may name.
_FIELDS = {
    **dict.fromkeys(("model", "tokenizer_model", "model_path"), (SENTENCEPIECE,)),
    **dict.fromkeys(("vocab_file", "vocab_path"), (VOCAB, WORDS)),
    "merge_file": (MERGES,),
    "spe_tokenizer_vocab": ("tokenizer.vocab",),
}


def _base_name(name: str) -> str:
    return re.sub(r"^[0-9a-f]{32}_", "", PureWindowsPath(name.removeprefix("nemo:")).name)


def _name_for(field: str, path: str) -> str:
    """Hugging Face's name for the file in a field of a NeMo tokenizer section."""
    if _base_name(path) in _KNOWN:
        return _base_name(path)
    return _FIELDS[field][-1 if path.endswith(".txt") else 0]


def _section(config: Mapping[str, Any]) -> dict[str, Any]:
    section = config.get("tokenizer")
    return section if isinstance(section, dict) else {}


def _named_files(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    return ((field, path) for field, path in _section(config).items() if field in _FIELDS and isinstance(path, str))


def has_vocabulary(files: Mapping[str, File]) -> bool:
    return any(name in files for name in _VOCABULARIES)


def given_files(path: PathLike) -> Files:
    """The files that ``--tokenizer`` names: a folder, or one file with its companions."""
    location = locate(path)
    if not location.exists():
        raise CheckpointError(f"The tokenizer {location} does not exist. Give a local file or folder.")
    folder = location if location.is_dir() else location.parent
    files = {name: (folder / name).file() for name in _KNOWN if (folder / name).is_file()}
    if location.is_file() and location.name not in files:
        file = location.file()
        file.refuse_lfs_pointer()
        if location.name.endswith(".json"):
            files = {FAST if isinstance(file.read_json().get("model"), dict) else VOCAB: file}
        else:
            files = {WORDS if location.name.endswith(".txt") else SENTENCEPIECE: file}
    if not has_vocabulary(files):
        raise CheckpointError(f"{location} is not a tokenizer: expected one of {some(_VOCABULARIES)}.")
    for file in files.values():
        file.refuse_lfs_pointer()
    if token_count(files) is None:
        raise CheckpointError(f"{location} is not a SentencePiece model or a Hugging Face tokenizer, or is damaged.")
    return files


def files_of(checkpoint: Checkpoint, given: PathLike | None, ledger: Ledger) -> Files:
    """The checkpoint's tokenizer, or the `given` one, under Hugging Face's names."""
    files = {_base_name(name): file for name, file in checkpoint.artifacts.items() if _base_name(name) in _KNOWN}
    if given is not None:
        return {name: file for name, file in files.items() if name == "generation_config.json"} | given_files(given)
    for field, path in _named_files(checkpoint.config):
        if file := _find(checkpoint, field, path, ledger):
            files[_name_for(field, path)] = file
    return files


def _find(checkpoint: Checkpoint, field: str, path: str, ledger: Ledger) -> File | None:
    """The file that a config names: packed in the checkpoint or, for a .ckpt, still on the disk."""
    artifacts = checkpoint.artifacts
    same_name = (file for name, file in artifacts.items() if _base_name(name) == _base_name(path))
    if packed := artifacts.get(path.removeprefix("nemo:")) or next(same_name, None):
        return packed
    if checkpoint.format != "ckpt" or not isinstance(checkpoint.location, LocalLocation) or "://" in path:
        return None
    for candidate in (checkpoint.location.path.parent / _base_name(path), path):
        with contextlib.suppress(CheckpointError, OSError):
            # The path comes from a file. Only a real tokenizer is taken, so it cannot copy out anything else.
            if (location := locate(candidate)).is_file() and _is_tokenizer(_name_for(field, path), location.file()):
                ledger.note(f"tokenizer.{field} was taken from {location}.")
                return location.file()
    return None


def _is_tokenizer(name: str, file: File) -> bool:
    if name == MERGES:
        return file.head(9) == b"#version:"
    return name != WORDS and token_count({name: file}) is not None  # any text would pass for a word list


def _sentencepiece(file: File) -> Any:
    import sentencepiece

    limits.enforce(f"The size of {file}", file.size, limits.TEXT_BYTES)
    with parsing(file, "a SentencePiece model"):
        return sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes() or b"\0")


def token_count(files: Mapping[str, File]) -> int | None:
    """How many tokens the tokenizer has, or None if that cannot be told."""
    with contextlib.suppress(CheckpointError), parsing("The tokenizer", "a tokenizer"):
        ids = list(files["added_tokens.json"].read_json().values()) if "added_tokens.json" in files else []
        if _SETTINGS in files:
            ids += map(int, files[_SETTINGS].read_json().get("added_tokens_decoder", ()))
        if FAST in files:
            content = files[FAST].read_json()
            ids += [len(content["model"]["vocab"]) - 1, *(token["id"] for token in content.get("added_tokens", ()))]
        elif SENTENCEPIECE in files:
            ids.append(_sentencepiece(files[SENTENCEPIECE]).get_piece_size() - 1)
        elif VOCAB in files:
            ids += files[VOCAB].read_json().values()
        else:
            ids.append(len(files[WORDS].read_text().splitlines()) - 1)
        return int(max(ids) + 1)
    return None


def hf_settings(files: Mapping[str, File]) -> tuple[Files, dict[str, int]]:
    """The tokenizer_config.json that a bare tokenizer needs, and the token ids that belong in config.json."""
    if _SETTINGS in files or not has_vocabulary(files) or token_count(files) is None:
        return {}, {}
    ids: dict[str, int] = {}
    if FAST in files:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    elif SENTENCEPIECE in files:
        model = _sentencepiece(files[SENTENCEPIECE])
        special = {kind: getattr(model, f"{kind}_id")() for kind in ("bos", "eos", "unk", "pad")}
        settings = {f"{kind}_token": model.id_to_piece(number) for kind, number in special.items() if number >= 0}
        settings["tokenizer_class"] = "LlamaTokenizer"
        ids = {f"{kind}_token_id": special[kind] for kind in ("bos", "eos") if special[kind] >= 0}
    elif VOCAB in files:
        settings = {"tokenizer_class": "GPT2Tokenizer"}
        if (end := files[VOCAB].read_json().get("<|endoftext|>")) is not None:
            ids = {"bos_token_id": end, "eos_token_id": end}
    else:
        settings = {"tokenizer_class": "BertTokenizer"}
    return {_SETTINGS: MemoryFile(_SETTINGS, json.dumps(settings, indent=2).encode())}, ids


def warn_if_absent(checkpoint: Checkpoint, files: Mapping[str, File]) -> None:
    if not has_vocabulary(files):
        named = [path for _, path in _named_files(checkpoint.config)]
        cause = f"names the tokenizer {some(named)}, which is not there" if named else "holds no tokenizer"
        warn(f"{checkpoint.location} {cause}, so the output has none. Supply one with --tokenizer PATH.")


def nemo_section(files: Mapping[str, File]) -> dict[str, Any]:
    """The ``tokenizer`` section of a NeMo GPT's config, for files packed under Hugging Face's names."""
    section: dict[str, Any] = dict.fromkeys(("library", "type", "model", "vocab_file", "merge_file"))
    if SENTENCEPIECE in files:
        return section | {"library": "sentencepiece", "model": f"nemo:{SENTENCEPIECE}", "sentencepiece_legacy": False}
    if VOCAB in files and MERGES in files:
        named = {"vocab_file": f"nemo:{VOCAB}", "merge_file": f"nemo:{MERGES}"}
        return section | {"library": "megatron", "type": "GPT2BPETokenizer", **named}
    if has_vocabulary(files):
        warn("NeMo 1 loads this kind of tokenizer only by name. Its files are packed; set tokenizer.type to its name.")
        return section | {"library": "huggingface"}
    return section


def packed(checkpoint: Checkpoint, given: PathLike | None, ledger: Ledger) -> tuple[dict[str, Any], Files]:
    """A NeMo config and its artifacts, with each file that the tokenizer section names either packed or unset."""
    config, artifacts = checkpoint.config, dict(checkpoint.artifacts)
    supplied = {} if given is None else given_files(given)
    named = dict(_named_files(config))
    if supplied:
        replaced = {_base_name(path) for field, path in named.items() if _name_for(field, path) in supplied}
        stale = [name for name in artifacts if _base_name(name) in (*replaced, *supplied)]
        ledger.drop(stale, "replaced by --tokenizer")
        artifacts = {name: file for name, file in artifacts.items() if name not in stale} | supplied
    changes: dict[str, Any] = {}
    for field, path in named.items():
        if (name := _name_for(field, path)) in supplied:
            changes[field] = f"nemo:{name}"
        elif path.startswith("nemo:") and path.removeprefix("nemo:") in artifacts:
            continue
        elif file := _find(checkpoint, field, path, ledger):
            name = next((each for each in artifacts if artifacts[each] is file), _base_name(path))
            artifacts[name], changes[field] = file, f"nemo:{name}"
        else:
            changes[field] = None
            warn(
                f"{checkpoint.location} names the tokenizer file {path}, which is not there, so tokenizer.{field} "
                "is unset in the output. Supply it with --tokenizer PATH."
            )
    if supplied and not any(_name_for(field, path) in supplied for field, path in named.items()):
        changes = nemo_section(supplied)
    if changes:
        config = config | {"tokenizer": ledger.update(_section(config), changes, "tokenizer.")}
    return config, artifacts
