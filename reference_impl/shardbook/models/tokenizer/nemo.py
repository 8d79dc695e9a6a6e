"""A tokenizer as NeMo keeps it: files in the checkpoint, and a ``tokenizer`` section of the config that names them.

From a section, NeMo builds either a plain SentencePiece tokenizer, or GPT-2's with another vocabulary. It loads any
other through transformers, by a name or a path that has to be valid where NeMo runs.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, parsing, some, warn
from shardbook.models.ledger import Ledger
from shardbook.models.tokenizer import contents, pipelines
from shardbook.models.tokenizer.contents import ADDED, FAST, KNOWN, MERGES, SENTENCEPIECE, SETTINGS, VOCAB, WORDS, Files
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import File, PathLike, locate

#: The fields of a NeMo tokenizer section that name a file, and the files that each may name.
_FIELDS = {
    **dict.fromkeys(("model", "tokenizer_model", "model_path"), (SENTENCEPIECE,)),
    **dict.fromkeys(("vocab_file", "vocab_path"), (VOCAB, WORDS)),
    "merge_file": (MERGES,),
    "spe_tokenizer_vocab": ("tokenizer.vocab",),
}
#: NeMo takes this id from GPT-2's files on the hub, whatever the vocabulary says.
_GPT2_END_OF_TEXT = 50256
#: Text on which tokenizers that share a vocabulary tend to part ways.
_PROBE = (
    "The model's 12345 WEIGHTS, isn't it?\n\n\tdef f(x):  return x+1.50   # caf\u00e9 \ufb01n \u6a21\u578b \U0001f600"
)


def _base_name(name: str) -> str:
    """A file's name without its folder, and without the random prefix that NeMo gives it in an archive."""
    return re.sub(r"^[0-9a-f]{32}_", "", PureWindowsPath(name.removeprefix("nemo:")).name)


def _name_for(field: str, path: str) -> str:
    """Hugging Face's name for the file in a field of a NeMo tokenizer section."""
    if _base_name(path) in KNOWN:
        return _base_name(path)
    return _FIELDS[field][-1 if path.endswith(".txt") else 0]


def _section(config: Mapping[str, Any]) -> dict[str, Any]:
    section = config.get("tokenizer")
    return section if isinstance(section, dict) else {}


def _named_files(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    return ((field, path) for field, path in _section(config).items() if field in _FIELDS and isinstance(path, str))


def files_of(checkpoint: Checkpoint, given: PathLike | None, ledger: Ledger) -> Files:
    """The checkpoint's tokenizer, or the `given` one, under Hugging Face's names."""
    files = {_base_name(name): file for name, file in checkpoint.artifacts.items() if _base_name(name) in KNOWN}
    if given is not None:
        files = {name: file for name, file in files.items() if name == contents.GENERATION}
        files |= contents.given_files(given)
    else:
        for field, path in _named_files(checkpoint.config):
            if file := _find(checkpoint, field, path, ledger):
                files[_name_for(field, path)] = file
        section = _section(checkpoint.config)
        is_bare = contents.kind_of(files) == VOCAB and SETTINGS not in files
        if is_bare and section.get("library") == "huggingface" and section.get("type") not in (None, "gpt2"):
            warn(
                f"NeMo cut text into words as {section['type']} does, which the files in {checkpoint.location} do "
                "not record, so GPT-2's way is assumed. Give that tokenizer's folder with --tokenizer PATH."
            )
    return files | _tokens_added_in_training(checkpoint, files, ledger)


def _tokens_added_in_training(checkpoint: Checkpoint, files: Files, ledger: Ledger) -> Files:
    """Files that list the tokens that NeMo or Megatron-LM added to the vocabulary each time that it was loaded."""
    section, args = _section(checkpoint.config), checkpoint.common.get("args")
    args = getattr(args, "__dict__", args)
    special = section.get("special_tokens") or (args.get("special_tokens") if isinstance(args, dict) else None)
    # Before 2.2, NeMo ignored a SentencePiece tokenizer's `special_tokens`, and picked out only tokens that were new.
    is_old = re.match(r"[01]\.|2\.[01]\.", str(checkpoint.config.get("nemo_version")))
    if is_old and section.get("library") != "huggingface":
        special = None
    roles = special if isinstance(special, dict) else {}
    lists = (list(roles.values()), special, section.get("additional_special_tokens"))
    tokens = [token for each in lists if isinstance(each, list) for token in each if isinstance(token, str)]
    if not tokens or not (ids := contents.vocabulary(files)):
        return {}
    new = [token for token in dict.fromkeys(tokens) if token not in ids]
    if contents.kind_of(files) != SENTENCEPIECE or files.keys() & {SETTINGS, ADDED}:
        if new:
            warn(
                f"{checkpoint.location} was trained with the added tokens {some(new)}, which the tokenizer's files "
                "lack. Give a tokenizer that has them with --tokenizer PATH."
            )
        return {}
    if not is_old:
        ledger.note("Between two added tokens, NeMo and Megatron drop a leading lone space that transformers keeps.")
    ids |= {token: number for number, token in enumerate(new, len(ids))}
    added = {token: ids[token] for token in (new if is_old else tokens)}
    return contents.json_files({ADDED: added, contents.SPECIAL: roles})


def _find(checkpoint: Checkpoint, field: str, path: str, ledger: Ledger) -> File | None:
    """The file that a config names: packed in the checkpoint or, for a .ckpt, still on the disk."""
    artifacts = checkpoint.artifacts
    same_name = (file for name, file in artifacts.items() if _base_name(name) == _base_name(path))
    if packed := artifacts.get(path.removeprefix("nemo:")) or next(same_name, None):
        return packed
    source = checkpoint.location
    if checkpoint.dialect is not Dialect.LIGHTNING or not isinstance(source, LocalLocation) or "://" in path:
        return None
    for candidate in (source.path.parent / _base_name(path), path):
        with contextlib.suppress(CheckpointError, OSError):
            # The path comes from a file. Only a real tokenizer is taken, so it cannot copy out anything else.
            if (location := locate(candidate)).is_file() and _is_tokenizer(_name_for(field, path), location.file()):
                ledger.note(f"tokenizer.{field} was taken from {location}.")
                return location.file()
    return None


def _is_tokenizer(name: str, file: File) -> bool:
    if name == MERGES:
        return file.head(9) == b"#version:"
    return name != WORDS and contents.token_count({name: file}) is not None  # any text would pass for a word list


def warn_if_absent(checkpoint: Checkpoint, files: Mapping[str, File]) -> None:
    if not contents.has_vocabulary(files):
        named = [path for _, path in _named_files(checkpoint.config)]
        cause = f"names the tokenizer {some(named)}, which is not there" if named else "holds no tokenizer"
        warn(f"{checkpoint.location} {cause}, so the output has none. Supply one with --tokenizer PATH.")


def nemo_section(files: Mapping[str, File]) -> dict[str, Any]:
    """The ``tokenizer`` section of a NeMo GPT's config, for files packed under Hugging Face's names.

    Where NeMo would give other ids, the section names no tokenizer, so that NeMo stops and does not tokenize wrongly.
    """
    section: dict[str, Any] = dict.fromkeys(("library", "type", "model", "vocab_file", "merge_file"))
    if not contents.has_vocabulary(files):
        return section
    if obstacle := why_nemo_differs(files):
        warn(
            f"NeMo 1 cannot load this tokenizer from a checkpoint and give the same ids: {obstacle}. Its files are "
            "kept. Before NeMo loads the model, set tokenizer.type to the tokenizer's Hugging Face folder or hub name."
        )
        return section | {"library": "huggingface", "use_fast": True}  # the slow classes ignore tokenizer.json
    if SENTENCEPIECE in files:
        return section | {"library": "sentencepiece", "model": f"nemo:{SENTENCEPIECE}", "sentencepiece_legacy": False}
    named = {"vocab_file": f"nemo:{VOCAB}", "merge_file": f"nemo:{MERGES}"}
    return section | {"library": "megatron", "type": "GPT2BPETokenizer", **named}


def why_nemo_differs(files: Mapping[str, File]) -> str | None:
    """Why NeMo, which reads only tokenizer.model, or vocab.json and merges.txt, would give other ids. None if not."""
    names = (SENTENCEPIECE,) if SENTENCEPIECE in files else (VOCAB, MERGES)
    if not all(name in files for name in names):
        return f"it has neither {SENTENCEPIECE} nor {VOCAB} with {MERGES}"
    read = {name: files[name] for name in names}
    if SENTENCEPIECE in files and not files.keys() & {FAST, SETTINGS, ADDED}:
        return None
    try:
        with parsing("the tokenizer", "one that NeMo reads"):
            nemo, inserted = pipelines.encoder(read), contents.special_tokens(read).values()
            added = contents.added_tokens(files)
            # NeMo inserts the beginning and end of a sequence by their ids, and never looks for them in a text.
            if split := [each for each in added if each not in inserted and added[each] not in nemo.encode(each)]:
                return f"it would split {some(split, 3)} into pieces"
            if contents.token_ids_differ(dict(files), read):
                return f"{names[0]} holds another vocabulary than {FAST}"
            if SENTENCEPIECE in files:
                # Two orders of the same pieces can tie for the best score, and the libraries break ties differently.
                is_same = sorted(nemo.encode(_PROBE)) == sorted(pipelines.encoder(files).encode(_PROBE))
            else:
                is_same = _splitting_rules(read) == _splitting_rules(files)
            if not is_same:
                return "it would normalize text, or cut it into words, in another way"
            if SENTENCEPIECE not in files and contents.vocabulary(read).get(contents.END_OF_TEXT) != _GPT2_END_OF_TEXT:
                return f"it would give {contents.END_OF_TEXT} the id {_GPT2_END_OF_TEXT}, as in GPT-2"
    except CheckpointError as error:
        return str(error).removesuffix(".")
    return None


def _splitting_rules(files: Mapping[str, File]) -> list[Any]:
    """All that decides how a BPE tokenizer splits ordinary text."""
    steps, settings = json.loads(pipelines.pipeline(files).to_str()), contents.json_in(files, SETTINGS)
    words = (steps["pre_tokenizer"] or {}) | {"trim_offsets": None}  # offsets do not change ids
    model = {name: value for name, value in steps["model"].items() if value and name not in ("vocab", "unk_token")}
    return [steps["normalizer"], words, model, bool(settings.get("add_prefix_space"))]


def packed(checkpoint: Checkpoint, given: PathLike | None, ledger: Ledger) -> tuple[dict[str, Any], Files]:
    """A NeMo config and its artifacts, with each file that the tokenizer section names either packed or unset."""
    config, artifacts = checkpoint.config, dict(checkpoint.artifacts)
    section, named = _section(config), dict(_named_files(config))
    supplied = {} if given is None else contents.given_files(given)
    changes: dict[str, Any] = {}
    if supplied:
        swapped = {field: _name_for(field, path) for field, path in named.items() if _name_for(field, path) in supplied}
        is_bare = not supplied.keys() & {FAST, SETTINGS, ADDED}
        if swapped and (is_bare or not why_nemo_differs(supplied)):
            changes = {field: f"nemo:{name}" for field, name in swapped.items()}
        else:
            about_the_old = [*named, *section.keys() & {"special_tokens", "additional_special_tokens"}]
            changes = dict.fromkeys(about_the_old) | nemo_section(supplied)
        still_named = {_base_name(path) for field, path in named.items() if field not in changes}
        replaced = {*KNOWN, *map(_base_name, named.values())} - {contents.GENERATION, *still_named}
        stale = [name for name in artifacts if _base_name(name) in (*replaced, *supplied)]
        ledger.drop(stale, "replaced by --tokenizer")
        artifacts = {name: file for name, file in artifacts.items() if name not in stale} | supplied
    for field, path in named.items():
        if field in changes or (path.startswith("nemo:") and path.removeprefix("nemo:") in artifacts):
            continue
        if file := _find(checkpoint, field, path, ledger):
            name = next((each for each in artifacts if artifacts[each] is file), _base_name(path))
            artifacts[name], changes[field] = file, f"nemo:{name}"
        else:
            changes[field] = None
            warn(
                f"{checkpoint.location} names the tokenizer file {path}, which is not there, so tokenizer.{field} "
                "is unset in the output. Supply it with --tokenizer PATH."
            )
    if changes:
        config = config | {"tokenizer": ledger.update(section, changes, "tokenizer.")}
    return config, artifacts
