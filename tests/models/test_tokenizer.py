"""A text keeps its token ids through every conversion. sentencepiece, tokenizers and transformers are the judges."""

import argparse
import io
import json
import shutil
import warnings

import pytest
import sentencepiece
import tokenizers
import yaml
from tokenizers import normalizers, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer

import shardbook
from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.models import FAMILIES, tokenizer
from shardbook.models.ledger import Ledger
from shardbook.models.tokenizer.contents import given_files
from shardbook.models.tokenizer.pipelines import encoder
from shardbook.storage.location import MemoryFile
from tiny_models import save_model

CORPUS = [*json.__doc__.splitlines(), *argparse.__doc__.splitlines(), *["It's 2024, IT'S 20245."] * 9]
TEXTS = [*CORPUS, " a", "a  b ", "", "caf\u00e9 cafe\u0301 \ufb01 \u6a21\u578b", "a<x>b <x>\n\n[INST] <0x41>"]
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
END = "<|endoftext|>"


def write(folder, files):
    """Files from bytes, or from values for JSON."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def in_memory(**contents):
    return {f"{name}.json": MemoryFile(name, json.dumps(each).encode()) for name, each in contents.items()}


def save_pieces(folder, **options):
    model = io.BytesIO()
    options = {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    write(folder, {"tokenizer.model": model.getvalue()})
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def save_bpe(folder, end=50256, fast=True, added=(), **steps):
    """A byte-level BPE tokenizer like GPT-2's, with `end` as the id of its last token."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, vocab_size=400, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    vocab = model["vocab"] | {f"<unused{number}>": number for number in range(400, end)} | {END: end}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, list(map(tuple, model["merges"]))))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    for name, step in steps.items():
        setattr(bpe, name, step)
    bpe.add_special_tokens([END, *added])
    bpe.model.save(str(write(folder, {"tokenizer.json": bpe.to_str().encode()} if fast else {})))
    return bpe


def in_transformers(files, folder, model_type="llama"):
    contents = {name: file.read_bytes() for name, file in (files | tokenizer.hf_settings(files)[0]).items()}
    return AutoTokenizer.from_pretrained(write(folder, contents | {"config.json": {"model_type": model_type}}))


def nemo_with(folder, version="2.3.0", **section):
    section = {"library": "sentencepiece", "model": "nemo:tokenizer.model"} | section
    return Checkpoint("nemo", {}, config={"tokenizer": section, "nemo_version": version}, artifacts=given_files(folder))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), vocab_size=416, num_hidden_layers=1)


# From NeMo and Megatron to Hugging Face


@pytest.mark.parametrize(
    "options",
    [
        LLAMA,
        LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<x>", "\n", "\n\n"]},
        {"model_type": "bpe"},
        {"model_type": "unigram", "byte_fallback": True, "control_symbols": ["[INST]"], "user_defined_symbols": "<x>"},
    ],
    ids=["like Llama's", "like Gemma's", "normalizing", "unigram"],
)
def test_transformers_gives_the_ids_of_a_bare_sentencepiece_model(options, tmp_path):
    pieces = save_pieces(tmp_path / "bare", **options)
    loaded = in_transformers(given_files(tmp_path / "bare"), tmp_path / "hf")
    assert loaded(TEXTS).input_ids == pieces.encode(TEXTS, add_bos=True)
    assert loaded.decode(loaded.encode("the  JSON"), skip_special_tokens=True) == pieces.decode(
        pieces.encode("the  JSON")
    )
    assert (len(loaded), loaded.eos_token_id) == (len(pieces), pieces.eos_id())
    assert tokenizer.nemo_section(given_files(tmp_path / "hf"))["library"] == "sentencepiece"


def test_a_model_that_transformers_cannot_run_gets_no_settings(tmp_path):
    save_pieces(tmp_path, model_type="word")
    with pytest.warns(CheckpointWarning, match="only the sentencepiece library"):
        assert tokenizer.hf_settings(given_files(tmp_path)) == ({}, {"bos_token_id": 1, "eos_token_id": 2})


def test_a_tiktoken_vocabulary_is_not_passed_off_as_gpt2s():
    with pytest.warns(CheckpointWarning, match="transformers cannot read it"):
        assert tokenizer.hf_settings(in_memory(vocab=[{"rank": 0, "token_bytes": "AA=="}])) == ({}, {})


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mistral"])
def test_transformers_gives_the_ids_of_megatrons_vocabulary_and_merges(model_type, tmp_path):
    bpe = save_bpe(tmp_path, end=400, fast=False)
    (tmp_path / "vocab.json").rename(tmp_path / "gpt2-vocab.json")
    with pytest.raises(CheckpointError, match="half of a BPE tokenizer"):
        given_files(tmp_path / "gpt2-vocab.json")
    (tmp_path / "merges.txt").rename(tmp_path / "gpt2-merges.txt")
    loaded = in_transformers(given_files(tmp_path / "gpt2-vocab.json"), tmp_path / "hf", model_type)
    assert loaded([*TEXTS, END]).input_ids == [bpe.encode(text).ids for text in (*TEXTS, END)]
    assert loaded.eos_token_id == 400


@pytest.mark.parametrize(("word", "expected"), [("Box", 6), ("other", 5)])
def test_a_word_list_is_lowercased_only_if_it_has_no_capitals(word, expected, tmp_path):
    write(tmp_path, {"vocab.txt": f"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nbox\n{word}\n".encode()})
    assert in_transformers(given_files(tmp_path), tmp_path / "hf", "bert").encode("Box") == [2, expected, 3]


@pytest.mark.parametrize(("version", "added"), [("2.3.0", ["<end>", "<a>", "<b>"]), ("1.23.0", ["<a>", "<b>"])])
def test_tokens_that_nemo_added_keep_their_ids(version, added, tmp_path):
    pieces = save_pieces(tmp_path, **LLAMA)
    source = nemo_with(tmp_path, version, special_tokens={"eos_token": "<end>"}, additional_special_tokens=added[-2:])
    files = tokenizer.files_of(source, None, Ledger())
    loaded, a, b = in_transformers(files, tmp_path / "hf"), 398 + len(added), 399 + len(added)
    # NeMo gives each stretch between added tokens to sentencepiece as a text of its own.
    assert loaded.encode("in<b>the <a>") == [1, *pieces.encode("in"), b, *pieces.encode("the "), a]
    assert tokenizer.token_count(files) == 400 + len(added)
    assert loaded.eos_token_id == tokenizer.hf_settings(files)[1]["eos_token_id"] == (400 if "<end>" in added else 2)


def test_tokens_that_megatron_lm_added_join_the_given_tokenizer(tmp_path):
    save_pieces(tmp_path, **LLAMA)
    source = Checkpoint("megatron_lm", {}, common={"args": argparse.Namespace(special_tokens=["<s>", "<a>"])})
    assert in_transformers(tokenizer.files_of(source, tmp_path, Ledger()), tmp_path / "hf").encode("<a>") == [1, 400]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "gpt2", "special_tokens": {"pad_token": "<pad>"}}, "added tokens <pad>"),
        ({"type": "Qwen/x"}, "Qwen/x"),
    ],
)
def test_what_only_the_hub_knew_is_reported(section, message, tmp_path):
    save_bpe(tmp_path, end=400, fast=False)
    with pytest.warns(CheckpointWarning, match=message):
        tokenizer.files_of(nemo_with(tmp_path, library="huggingface", model=None, **section), None, Ledger())


# From Hugging Face to NeMo


def assert_left_to_transformers(folder, reason):
    with pytest.warns(CheckpointWarning, match=f"{reason}.*set tokenizer.type"):
        section = tokenizer.nemo_section(given_files(folder))
    assert {name: value for name, value in section.items() if value} == {"library": "huggingface", "use_fast": True}


@pytest.mark.parametrize("fast", [False, True])
def test_gpt2s_kind_is_nemos_own(fast, tmp_path):
    save_bpe(tmp_path, fast=fast)
    assert tokenizer.nemo_section(given_files(tmp_path))["type"] == "GPT2BPETokenizer"


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({"added": ["<|im_start|>"]}, {}, r"split <\|im_start\|>"),
        ({"normalizer": normalizers.NFC()}, {}, "another way"),
        ({"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.ByteLevel()])}, {}, "way"),
        ({}, {"add_prefix_space": True}, "another way"),
        ({"fast": False}, {"tokenizer_class": "Qwen2Tokenizer"}, "another way"),
        ({"fast": False}, {"tokenizer_class": "CLIPTokenizer"}, "how a CLIPTokenizer cuts text"),
        ({"fast": False, "end": 400}, {}, "the id 50256"),
    ],
)
def test_other_byte_level_tokenizers_do_not_become_gpt2s(options, settings, reason, tmp_path):
    save_bpe(tmp_path, **options)
    assert_left_to_transformers(write(tmp_path, {"tokenizer_config.json": settings}), reason)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"added_tokens.json": {"<pad>": 400}}, "split <pad>"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"3": {"content": "[INST]"}}}}, r"split \[INST\]"),
        ({"tokenizer_config.json": {"add_prefix_space": False}}, "another way"),
    ],
)
def test_a_sentencepiece_model_is_not_packed_without_what_lies_beside_it(files, reason, tmp_path):
    save_pieces(tmp_path, control_symbols=["[INST]"], **LLAMA)
    assert_left_to_transformers(write(tmp_path, files), reason)


def test_a_given_tokenizer_replaces_all_of_the_old_one(model, tmp_path):
    save_pieces(tmp_path / "pieces", **LLAMA)
    chat = save_bpe(tmp_path / "chat", end=400, added=["<|im_start|>"])
    shardbook.convert(model, tmp_path / "a.nemo", to="nemo", tokenizer=tmp_path / "pieces")
    with pytest.warns(CheckpointWarning, match="im_start"):
        shardbook.convert(tmp_path / "a.nemo", tmp_path / "b.nemo", to="nemo", tokenizer=tmp_path / "chat")
    assert set(shardbook.open(tmp_path / "b.nemo").artifacts) - {"generation_config.json"} == set(
        given_files(tmp_path / "chat")
    )
    shardbook.convert(tmp_path / "b.nemo", tmp_path / "back", to="hf")
    text = "<|im_start|>the 2024"
    assert AutoTokenizer.from_pretrained(tmp_path / "back").encode(text) == chat.encode(text).ids


def test_a_given_tokenizer_does_not_take_over_a_section_that_would_change_its_ids(tmp_path):
    save_bpe(tmp_path / "old", fast=False)
    save_bpe(tmp_path / "new", added=["<|im_start|>"])
    source = nemo_with(tmp_path / "old", **tokenizer.nemo_section(given_files(tmp_path / "old")))
    with pytest.warns(CheckpointWarning, match="im_start"):
        section = tokenizer.packed(source, tmp_path / "new", Ledger())[0]["tokenizer"]
    assert (section["library"], section["type"], section["vocab_file"]) == ("huggingface", None, None)


# Quantization


def test_a_qnemo_names_a_sentencepiece_model_only_if_that_is_the_whole_tokenizer(model, tmp_path):
    save_pieces(tmp_path / "given", **LLAMA)
    shardbook.quantize(model, tmp_path / "plain", algorithm="int8_wo", tokenizer=tmp_path / "given")
    section = yaml.safe_load((tmp_path / "plain/tokenizer_config.yaml").read_text())
    assert (section["model"], section["sentencepiece_legacy"]) == ("tokenizer.model", False)
    write(tmp_path / "given", {"added_tokens.json": {"<a>": 400}})
    shardbook.quantize(model, tmp_path / "added", algorithm="int8_wo", tokenizer=tmp_path / "given")
    assert not (tmp_path / "added/tokenizer_config.yaml").exists()
    assert AutoTokenizer.from_pretrained(tmp_path / "added").encode("<a>") == [1, 400]


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_calibration_reads_vocabulary_and_merges_as_transformers_does(name, tmp_path):
    save_bpe(tmp_path, end=400, fast=False)
    added = {"400": {"content": END, "special": True}, "401": {"content": "<x>", "special": True}}
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": name, "added_tokens_decoder": added}})
    ours = encoder(given_files(tmp_path))
    assert [ours.opening + ours.encode(text) for text in TEXTS] == AutoTokenizer.from_pretrained(tmp_path)(
        TEXTS
    ).input_ids


@pytest.mark.parametrize(("legacy", "after"), [(True, "▁the"), (False, "the")])
def test_calibration_keeps_the_tokens_added_to_a_sentencepiece_model(legacy, after, tmp_path):
    pieces = save_pieces(tmp_path, **LLAMA)
    write(tmp_path, {"added_tokens.json": {"<a>": 400}, "tokenizer_config.json": {"legacy": legacy}})
    ours = encoder(given_files(tmp_path))
    ids = ours.encode("<a>the")
    assert (ours.opening, ids[0], "".join(pieces.id_to_piece(ids[1:]))) == ([1], 400, after)


def test_perplexity_uses_the_models_tokenizer_and_not_the_baselines(model, tmp_path):
    ours, baseline = (shutil.copytree(model, tmp_path / name) for name in ("ours", "baseline"))
    save_pieces(ours, **LLAMA)
    save_bpe(baseline, end=400)
    text = write(tmp_path, {"text": CORPUS[0].encode()}) / "text"
    with pytest.warns(CheckpointWarning, match="ratio may mean nothing"):
        compared = shardbook.perplexity(ours, text=text, baseline=baseline)
    assert compared.perplexity == shardbook.perplexity(ours, text=text).perplexity


# Token ids


@pytest.mark.parametrize(
    "model_type", [family.model_type for family in FAMILIES if family.model_type in CONFIG_MAPPING]
)
@pytest.mark.parametrize("size", [2, 96, 200_000])
def test_transformers_assumes_no_id_outside_the_vocabulary(model_type, size):
    def ids(config):
        with warnings.catch_warnings(action="ignore"):
            loaded = AutoConfig.for_model(**config)
        found = [getattr(loaded, f"{role}_token_id", None) for role in ("bos", "eos", "pad")]
        return [each[0] if isinstance(each, list) else each for each in found]

    config = {"model_type": model_type, "vocab_size": size}
    expected = [number if number is not None and number < size else None for number in ids(config)]
    result = tokenizer.with_valid_token_ids(config, {}, Ledger())
    assert (result == config) == (ids(config) == expected)
    if model_type == "glm" and expected[1] is None:  # GLM puts its own ids in the place of a null eos
        assert result["eos_token_id"] is None
        expected[1] = 151329
    assert ids(result) == expected


@pytest.mark.parametrize(
    ("stated", "changes"),
    [
        ({}, {"bos_token_id": 3, "eos_token_id": 4}),
        ({"bos_token_id": None, "eos_token_id": [0, 9], "pad_token_id": 0}, {}),
        ({"bos_token_id": 50256, "eos_token_id": [9, 10]}, {"bos_token_id": 3, "eos_token_id": [9]}),
        ({"bos_token_id": 0, "eos_token_id": [10], "pad_token_id": -1}, {"eos_token_id": 4, "pad_token_id": 5}),
    ],
)
def test_ids_that_are_absent_or_outside_become_the_tokenizers(stated, changes):
    roles = {"bos_token": "b", "eos_token": {"content": "e"}, "pad_token": "p"}
    files = in_memory(vocab={"b": 3, "e": 4, "p": 5}, tokenizer_config=roles)
    config, ledger = {"model_type": "llama", "vocab_size": 10} | stated, Ledger()
    assert tokenizer.with_valid_token_ids(config, files, ledger) == config | changes
    assert ledger.changed == {name: (stated[name], changes[name]) for name in changes if name in stated}


def test_token_ids_differ(tmp_path):
    save_bpe(tmp_path, end=400)
    files, differ = given_files(tmp_path), tokenizer.token_ids_differ
    bare = {"vocab.json": files["vocab.json"]}
    assert differ(files, bare) is differ(files, {}) is differ({}, files) is None
    assert "'<a>' has no id in the first tokenizer and the id 401" in differ(
        files, bare | in_memory(added_tokens={"<a>": 401})
    )
    assert "'a' has the id 0" in differ(in_memory(vocab={"a": 0, "b": 1}), in_memory(vocab={"b": 0, "a": 1}))
