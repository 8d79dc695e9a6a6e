import gzip
import json

import pytest
import sentencepiece
import tokenizers

from corpus import case
from shardbook.errors import CheckpointError
from shardbook.storage.location import MemoryFile, locate
from shardbook.tools.quantize import windows
from shardbook.tools.quantize.windows import read_windows

PIECES = case("nemo", "qnemo_int4_awq_tp2") / "checkpoint" / "tokenizer.model"
ARTIFACTS = {"tokenizer.model": locate(PIECES).file()}
CONFIG = {"vocab_size": 96, "max_position_embeddings": 16}
TEXT = "the rank saves its shard\nand the other ranks load it\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="text.txt", artifacts=ARTIFACTS, samples=64, length=8):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_windows(tmp_path / name, artifacts, CONFIG, samples, length).tolist()

    return read


def test_each_window_opens_with_the_beginning_of_sequence_token(read):
    pieces = sentencepiece.SentencePieceProcessor(str(PIECES))
    tokens = pieces.encode(TEXT)
    assert read(TEXT, samples=2) == [[pieces.bos_id(), *tokens[:7]], [pieces.bos_id(), *tokens[7:14]]]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "windows.txt"),
        (TEXT.encode("utf-16"), "notepad.txt"),
        ("\r\n" + json.dumps({"id": 1, "text": TEXT}) + "\r\n\r\n", "blank lines.jsonl"),
        (json.dumps({"text": TEXT}).encode("utf-8-sig"), "no_suffix"),
        (json.dumps([{"text": TEXT}], indent=2), "array.json"),
        (json.dumps(TEXT), "strings.jsonl"),
    ],
)
def test_the_same_text_saved_another_way(read, content, name):
    assert read(content, name) == read(TEXT)


def test_token_ids_need_no_tokenizer_and_a_short_text_is_one_window(read):
    lines = '{"input_ids": [5, 6, 7]}\n{"input_ids": [8, 9]}\n'
    assert read(lines, artifacts={}, length=2) == [[5, 6], [7, 8]]
    assert read(lines, artifacts={}) == [[5, 6, 7, 8, 9]]


def test_only_whole_lines_at_the_start_of_a_large_corpus_are_read(read, monkeypatch):
    monkeypatch.setattr(windows, "_MOST_CHARACTERS", 50)
    assert read('{"input_ids": [5, 6]}\n' * 9, length=2) == [[5, 6], [5, 6]]


@pytest.mark.parametrize("opens", [False, True])
def test_hugging_face_tokenizer_with_its_own_truncation(read, opens):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 3, "a": 4, "b": 5}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    if opens:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    artifacts = {"tokenizer.json": MemoryFile("tokenizer.json", tokenizer.to_str().encode())}
    assert read("a b b a", artifacts=artifacts) == [[3] * opens + [4, 5, 5, 4]]


def test_gpt2_style_files(read):
    files = {"vocab.json": json.dumps({"a": 0, "b": 1, "ab": 2, "Ġ": 3}), "merges.txt": "#version: 0.2\na b\n"}
    assert read("ab ba", artifacts={name: MemoryFile(name, text.encode()) for name, text in files.items()}) == [
        [2, 3, 1, 0]
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (" \n", {}, "holds no text"),
        (b"PK\x03\x04\x14\0\0\0", {}, "is not text"),
        (gzip.compress(TEXT.encode(), mtime=0), {}, "unpacked if it is compressed"),
        ("café au lait".encode("latin-1"), {}, "UTF-8"),
        ('{"text": "a"}\n{"text": "b', {}, "Line 2 .* is not valid JSON"),
        ('{"prompt": "a"}\n{"prompt": "b"}', {}, "Line 1 .* has the keys prompt"),
        ('{"input_ids": [1, 96]}', {}, "token 96, but the model has 96"),
        ('{"input_ids": [1, -100]}', {}, "token -100"),
        (TEXT, {"artifacts": {}}, "--tokenizer"),
        (TEXT, {"length": 17}, "context, 16"),
    ],
)
def test_refusals(read, content, options, message):
    with pytest.raises(CheckpointError, match=message):
        read(content, **options)
