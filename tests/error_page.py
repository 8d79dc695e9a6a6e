"""Holds docs/reference/errors.md to what the real tools say."""

import contextlib
import re
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from corpus import case

PAGE = Path(__file__).parents[1] / "docs/reference/errors.md"
#: The message that each entry quotes, by its heading. The page's box searches for these too.
QUOTES = dict(re.findall(r"^### (.*)\n\n```text\n(.*)\n```", PAGE.read_text(), re.MULTILINE))


def assert_quoted(heading, message):
    """`message` must contain the ``text`` block under a heading of the page. There, ``...`` matches anything."""
    assert heading in QUOTES, f"The page quotes nothing under {heading!r}. The message is:\n{message}"
    pattern = ".*".join(map(re.escape, QUOTES[heading].split("...")))
    assert re.search(pattern, " ".join(str(message).split())), f"Under {heading!r}, the page lacks:\n{message}"


@contextlib.contextmanager
def quoted(heading):
    """The block must raise what the page quotes under a heading."""
    with pytest.raises(BaseException) as caught:  # DCP's exception is not an Exception
        yield
    assert_quoted(heading, "".join(traceback.format_exception_only(caught.value)))


def pytorch_errors(folder):
    """Provoke each error that the page quotes from PyTorch, and return the exceptions by heading."""
    errors = {}

    def provoke(heading, load, *args, **options):
        with pytest.raises(BaseException) as caught:
            load(*args, **options)
        errors[heading] = caught.value

    dcp.save({"w": torch.ones(4)}, checkpoint_id=folder)
    provoke("Missing key", dcp.load, {"model": {"w": torch.ones(4)}}, checkpoint_id=folder)
    provoke("Size mismatch", dcp.load, {"w": torch.ones(2)}, checkpoint_id=folder)
    (folder / "__0_0.distcp").unlink()
    provoke("A .distcp file is missing", dcp.load, {"w": torch.ones(4)}, checkpoint_id=folder)
    megatron = case("megatron", "mcore012_torch_dist_mixed") / "checkpoint"
    provoke("No module named megatron", dcp.load, {"w": torch.ones(4)}, checkpoint_id=megatron)

    ckpt, file = case("nemo", "ckpt_last") / "checkpoint.ckpt", folder / "file"
    provoke("Weights only load failed", torch.load, ckpt)
    file.write_bytes(ckpt.read_bytes()[:2000])
    provoke("Failed finding central directory", torch.load, file)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    provoke("Invalid load key v", torch.load, file, weights_only=False)
    return errors
