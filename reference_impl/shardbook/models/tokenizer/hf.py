"""What transformers needs beside a vocabulary: the tokenizer's settings, and token ids in the model's config."""

from collections.abc import Mapping
from typing import Any

from shardbook.errors import CheckpointError, warn
from shardbook.models.hf_config import find_family
from shardbook.models.ledger import Ledger
from shardbook.models.tokenizer import contents, pipelines
from shardbook.models.tokenizer.contents import FAST, MERGES, SENTENCEPIECE, SETTINGS, VOCAB, WORDS, Files
from shardbook.storage.location import File, MemoryFile

_CLASSES = {VOCAB: "GPT2Tokenizer", WORDS: "BertTokenizer"}
_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def hf_settings(files: Mapping[str, File]) -> tuple[Files, dict[str, int]]:
    """The files that transformers needs beside a bare tokenizer, and the token ids that belong in config.json."""
    kind = contents.kind_of(files)
    if kind is None or SETTINGS in files:
        return {}, {}
    if not (tokens := contents.vocabulary(files)):
        warn(
            f"{files[kind]} is copied, but transformers cannot read it. Give a tokenizer that it can with --tokenizer."
        )
        return {}, {}
    generated: Files = {}
    ids = _special_ids(files, _ID_FIELDS[:2])
    settings: dict[str, Any] = {"tokenizer_class": _CLASSES.get(kind, "PreTrainedTokenizerFast")}
    if kind == SENTENCEPIECE or (kind == VOCAB and MERGES in files):
        # From the older files transformers builds what is usual for the model type. tokenizer.json leaves it no choice.
        try:
            generated[FAST] = MemoryFile(FAST, pipelines.pipeline(files).to_str().encode())
        except CheckpointError as error:
            warn(f"{error} It is copied as it is: tokenize with the library that made it, not with transformers.")
            return {}, ids
        settings |= contents.special_tokens(files) | {"model_input_names": ["input_ids", "attention_mask"]}
    elif kind == WORDS and any(token != token.lower() for token in tokens if not token.startswith("[")):
        settings["do_lower_case"] = False
    return generated | contents.json_files({SETTINGS: settings}), ids


def _special_ids(files: Mapping[str, File], fields: tuple[str, ...]) -> dict[str, int]:
    ids = contents.vocabulary(files)
    roles = contents.special_tokens(files) if ids else {}
    return {f"{role}_id": ids[token] for role, token in roles.items() if f"{role}_id" in fields and token in ids}


def with_valid_token_ids(config: Mapping[str, Any], files: Mapping[str, File], ledger: Ledger) -> dict[str, Any]:
    """A Hugging Face config whose bos, eos and pad ids, stated or assumed, lie inside its vocabulary.

    An id that is stated and inside stays. Any other becomes the tokenizer's, or null if the tokenizer has none.
    """
    result, size, family = dict(config), config.get("vocab_size"), find_family(config)
    if family is None or not isinstance(size, int):  # only a table knows which ids are assumed, and may be null
        return result

    def is_inside(number: object) -> bool:
        return isinstance(number, int) and 0 <= number < size

    known = {field: number for field, number in _special_ids(files, _ID_FIELDS).items() if is_inside(number)}
    for field, assumed in zip(_ID_FIELDS, family.token_ids, strict=True):
        if field in config:
            stated = config[field] if isinstance(config[field], list) else [config[field]]
            inside = list(filter(is_inside, stated))
            if config[field] is not None and inside != stated:
                result = ledger.update(result, {field: inside or known.get(field)})
        elif field != "pad_token_id" or assumed is not None:  # a pad id stops its row from training, so none is added
            wanted = known.get(field, assumed if is_inside(assumed) else None)
            if wanted != assumed:
                result[field] = wanted
    return result
