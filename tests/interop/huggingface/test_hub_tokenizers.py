"""Published tokenizers, fetched by name, keep their ids."""

import json
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoTokenizer

from shardbook.errors import CheckpointWarning
from shardbook.models.tokenizer import hf_settings, nemo_section
from shardbook.models.tokenizer.contents import given_files

LINES = [*Path(json.__file__).read_text().splitlines(), "caf\u00e9 \ufb01 \u6a21\u578b"]


def files_of(name):
    return given_files(snapshot_download(name, allow_patterns=["tokenizer*", "vocab.json", "merges.txt"]))


def test_only_gpt2_gets_nemos_gpt2_tokenizer():
    assert nemo_section(files_of("openai-community/gpt2"))["type"] == "GPT2BPETokenizer"
    with pytest.warns(CheckpointWarning, match="im_start"):
        assert nemo_section(files_of("HuggingFaceTB/SmolLM2-135M-Instruct"))["library"] == "huggingface"


def test_transformers_gives_the_ids_of_t5s_bare_sentencepiece_model(tmp_path):
    path = hf_hub_download("google-t5/t5-small", "spiece.model")
    for name, file in hf_settings(given_files(path))[0].items():
        (tmp_path / name).write_bytes(file.read_bytes())
    ours, theirs = AutoTokenizer.from_pretrained(tmp_path), sentencepiece.SentencePieceProcessor(path)
    assert ours(LINES).input_ids == theirs.encode(LINES)
