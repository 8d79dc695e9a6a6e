"""The messages of PyTorch that the error page quotes. The other tools' are provoked in tests/interop."""

import re
from pathlib import Path

import pytest
import torch

from error_page import PAGE, QUOTES, pytorch_errors, quoted

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TESTS = Path(__file__).parents[1]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the page quotes PyTorch 2.13")
def test_pytorch_says_what_the_page_quotes(tmp_path):
    for heading, error in pytorch_errors(tmp_path).items():
        with quoted(heading):
            raise error


def test_every_message_on_the_page_is_provoked_by_some_test():
    tests = "".join(file.read_text() for file in [TESTS / "error_page.py", *TESTS.glob("interop/**/test_*.py")])
    assert QUOTES and [heading for heading in QUOTES if f'"{heading}"' not in tests] == []


def test_every_entry_starts_with_its_message_and_shows_a_command_or_code():
    entries = re.findall(r"^### (.*)\n((?s:.*?))(?=^##)", PAGE.read_text(), re.MULTILINE)
    assert [heading for heading, _ in entries] == list(QUOTES)
    fence = re.compile(r"^```\{?(console|python|not-executed)", re.MULTILINE)
    assert [heading for heading, text in entries if not fence.search(text)] == []
