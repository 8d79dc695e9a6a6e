"""Turn text into token ids, whichever files describe the tokenizer.

The `tokenizers` library runs a pipeline: it picks out the added tokens, normalizes the rest of the text, cuts it into
words and splits each word. tokenizer.json holds a whole pipeline. Here one is built for the older kinds of files too.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shardbook.errors import CheckpointError, parsing
from shardbook.models.tokenizer import contents
from shardbook.models.tokenizer.contents import FAST, MERGES, SENTENCEPIECE, SETTINGS, VOCAB, json_in
from shardbook.storage.location import File

_SPACE = "▁"  # how SentencePiece writes a space
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: The numbers of fields and of their values in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TYPE, _NORMAL, _CONTROL, _USER_DEFINED, _BYTE = 3, 1, 3, 4, 6
_MODEL_TYPE, _UNIGRAM, _BPE, _SPACE_AS_SUFFIX = 3, 1, 2, 24
_CHARACTER_MAP, _ADD_PREFIX, _SQUEEZE_SPACES = 2, 3, 4


class Encoder(NamedTuple):
    #: Gives the ids of a text, and adds none.
    encode: Callable[[str], list[int]]
    #: What the model expects before any text: its beginning-of-sequence token, or nothing.
    opening: list[int]


def encoder(files: Mapping[str, File]) -> Encoder:
    """The tokenizer in `files`, ready to use."""
    if contents.kind_of(files) == SENTENCEPIECE:
        model, settings = contents.sentencepiece_model(files[SENTENCEPIECE]), json_in(files, SETTINGS)
        is_extended = any(number >= len(model) for number in contents.vocabulary(files).values())
        if not is_extended and settings.get("add_prefix_space") is not False:
            opens = model.bos_id() >= 0 and settings.get("add_bos_token", True)
            return Encoder(model.encode, [model.bos_id()] if opens else [])
    tokenizer = pipeline(files)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    probe = tokenizer.encode("a")
    opening = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
    return Encoder(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, opening)


def pipeline(files: Mapping[str, File]) -> Tokenizer:
    """The pipeline in tokenizer.json, or else one that does what the other files describe."""
    kind, settings = contents.kind_of(files), json_in(files, SETTINGS)
    if kind not in (FAST, SENTENCEPIECE) and not (kind == VOCAB and MERGES in files):
        raise CheckpointError(
            'The checkpoint has no tokenizer for the text. Pass --tokenizer, or give {"input_ids": [...]} lines.'
        )
    with parsing(files[kind], "a tokenizer"):
        if kind == FAST:
            return Tokenizer.from_str(files[FAST].read_text())
        tokenizer = _from_sentencepiece(files[kind], settings) if kind == SENTENCEPIECE else _from_bpe(files, settings)
        special, ids = contents.special_tokens(files), contents.vocabulary(files)
        whole = {*contents.added_tokens(files), *special.values(), *settings.get("additional_special_tokens", ())}
        for token in sorted(whole & ids.keys(), key=ids.__getitem__):
            tokenizer.add_special_tokens([tokenizers.AddedToken(token, normalized=False)])
            if tokenizer.token_to_id(token) != ids[token]:
                raise CheckpointError(f"The added token {token!r} has the id {ids[token]}, which is not the next one.")
        if (bos := special.get("bos_token", "")) in ids and settings.get("add_bos_token", kind == SENTENCEPIECE):
            tokenizer.post_processor = processors.TemplateProcessing(
                [bos, "$A"], [bos, "$A", bos, "$B"], [(bos, ids[bos])]
            )
        return tokenizer


def _from_bpe(files: Mapping[str, File], settings: Mapping[str, Any]) -> Tokenizer:
    """vocab.json and merges.txt do not say how a text is cut into words. The tokenizer's class does."""
    with parsing(files[MERGES], "a list of BPE merges"):
        lines = [line for line in files[MERGES].read_text().splitlines() if line and not line.startswith("#version")]
        merges = [(left, right) for left, right in (line.split(" ") for line in lines)]
        tokenizer = Tokenizer(models.BPE(files[VOCAB].read_json(), merges))
    name = (settings.get("tokenizer_class") or "GPT2Tokenizer").removesuffix("Fast")
    if name == "GPT2Tokenizer":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    elif name == "Qwen2Tokenizer":
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    else:
        raise CheckpointError(f"Only transformers knows how a {name} cuts text. Save it from there, with a {FAST}.")
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_sentencepiece(file: File, settings: Mapping[str, Any]) -> Tokenizer:
    model = contents.sentencepiece_model(file)
    fields = _protobuf_fields(model.serialized_model_proto())
    trainer, rules = (dict(_protobuf_fields(dict(fields).get(number, b""))) for number in (_TRAINER, _NORMALIZER))
    if trainer.get(_MODEL_TYPE, _UNIGRAM) not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX):
        raise CheckpointError(f"{file} is a kind of SentencePiece model that only the sentencepiece library can run.")
    kinds = [dict(_protobuf_fields(value)).get(_PIECE_TYPE, _NORMAL) for number, value in fields if number == _PIECES]
    scores = {model.id_to_piece(number): model.get_score(number) for number in range(len(model))}

    def pieces(*wanted: int) -> list[str]:
        return [piece for piece, kind in zip(scores, kinds, strict=True) if kind in wanted]

    has_bytes, unsplit = _BYTE in kinds, sorted(pieces(_USER_DEFINED), key=len, reverse=True)
    if trainer.get(_MODEL_TYPE) == _BPE:
        ids = {piece: number for number, piece in enumerate(scores)}
        merges = _merges({piece: scores[piece] for piece in pieces(_NORMAL)})
        unknown = {"unk_token": model.id_to_piece(model.unk_id()), "fuse_unk": True, "byte_fallback": has_bytes}
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=bool(unsplit), **unknown))
    else:
        scores |= dict.fromkeys(pieces(_CONTROL, _BYTE), -1e4)  # a text that spells one of these does not mean it
        tokenizer = Tokenizer(models.Unigram(list(scores.items()), model.unk_id(), has_bytes))

    adds_prefix = rules.get(_ADD_PREFIX, True) and settings.get("add_prefix_space") is not False
    steps: list[Any] = [normalizers.Precompiled(rules[_CHARACTER_MAP])] if rules.get(_CHARACTER_MAP) else []
    if rules.get(_SQUEEZE_SPACES, True):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    cuts: list[Any] = []
    if adds_prefix and settings.get("legacy") is False:  # transformers then puts no space after an added token
        cuts.append(pre_tokenizers.Metaspace(_SPACE, "first", split=False))
    elif adds_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    if unsplit:
        escaped = ("".join(f"\\x{{{ord(character):x}}}" for character in piece) for piece in unsplit)
        cuts.append(pre_tokenizers.Split(Regex("|".join(escaped)), "isolated"))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    to_text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", left=int(adds_prefix))])
    return tokenizer


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges. It joins the two neighbours that make the piece with the best score."""
    pairs = [(piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece))]
    pairs = [(left, right) for left, right in pairs if left in scores and right in scores]
    # Among equals it takes the leftmost, so in a run of spaces the left part is the one that grows.
    return sorted(pairs, key=lambda pair: (-scores["".join(pair)], -len(pair[0])))


def _protobuf_fields(message: bytes) -> list[tuple[int, Any]]:
    """The number and value of each field. The sentencepiece library has no calls for the few that are needed here."""
    fields: list[tuple[int, Any]] = []
    position = 0

    def integer() -> int:
        nonlocal position
        value, shift, byte = 0, 0, 0x80
        while byte & 0x80:
            byte = message[position]
            value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
        return value

    while position < len(message):
        number, wire_type = divmod(integer(), 8)
        if wire_type == 0:
            fields.append((number, integer()))
        else:
            size = integer() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            fields.append((number, message[position : position + size]))
            position += size
    return fields
