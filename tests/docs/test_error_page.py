"""The error page's quotes of PyTorch and safetensors. The other tools' are provoked in tests/interop."""

import re
from pathlib import Path

import pytest
import torch

from corpus import case
from error_page import PAGE, QUOTES, assert_quoted, contains, pytorch_errors, quoted

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TESTS = Path(__file__).parents[1]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the page quotes PyTorch 2.13")
def test_pytorch_says_what_the_page_quotes(tmp_path):
    errors = pytorch_errors(tmp_path)
    for heading, text in errors:
        assert_quoted(heading, text)
    # Interop tests are satisfied by any quote of an entry, so entries with several must be provoked here.
    several = [(heading, quote) for heading, quotes in QUOTES.items() if len(quotes) > 1 for quote in quotes]
    for heading, quote in several:
        assert any(contains(text, quote) for under, text in errors if under == heading), f"Nothing provokes {quote!r}"
    endings = {text.split("header: ")[-1].strip() for under, text in errors if "deserializing" in under}
    assert [ending for ending in endings if f"- `{ending}`" not in PAGE.read_text()] == []


def test_single_files_in_every_supported_pytorch(tmp_path):
    ckpt, file = case("nemo", "ckpt_last") / "checkpoint.ckpt", tmp_path / "file"
    with quoted("Weights only load failed"):
        torch.load(ckpt)
    file.write_bytes(ckpt.read_bytes()[:2000])
    with quoted("Failed finding central directory"):
        torch.load(file)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with quoted("Invalid load key v"):
        torch.load(file, weights_only=False)


def test_every_message_on_the_page_is_provoked_by_some_test():
    tests = "".join(file.read_text() for file in [TESTS / "error_page.py", *TESTS.glob("interop/**/test_*.py")])
    assert QUOTES and [heading for heading in QUOTES if f'"{heading}"' not in tests] == []


def test_every_entry_starts_with_its_message_and_shows_a_command_or_code():
    entries = re.findall(r"^### (.*)\n((?s:.*?))(?=^##)", PAGE.read_text(), re.MULTILINE)
    assert [heading for heading, _ in entries] == list(QUOTES)
    fence = re.compile(r"^```\{?(console|python|not-executed)", re.MULTILINE)
    assert [heading for heading, text in entries if not fence.search(text)] == []
