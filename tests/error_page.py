"""Holds docs/reference/errors.md to what the real tools say."""

import argparse
import contextlib
import re
import traceback
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from corpus import case

PAGE = Path(__file__).parents[1] / "docs/reference/errors.md"
BLOCKS = re.findall(r"^### (.*)\n\n```text\n((?s:.*?))\n```", PAGE.read_text(), re.MULTILINE)
#: The messages that each entry quotes, by its heading. The page's box searches for these too.
QUOTES = {heading: block.splitlines() for heading, block in BLOCKS}


def contains(message, quote):
    """Whether the message contains the quote, in which ``...`` matches anything."""
    pattern = ".*".join(map(re.escape, quote.split("...")))
    return bool(re.search(pattern, " ".join(str(message).split())))


def assert_quoted(heading, message):
    """`message` must contain a line of the ``text`` block under a heading of the page."""
    assert heading in QUOTES, f"The page quotes nothing under {heading!r}. The message is:\n{message}"
    assert any(contains(message, quote) for quote in QUOTES[heading]), f"Under {heading!r}, the page lacks:\n{message}"


@contextlib.contextmanager
def quoted(heading):
    """The block must raise what the page quotes under a heading."""
    with pytest.raises(BaseException) as caught:  # DCP's exception is not an Exception
        yield
    assert_quoted(heading, "".join(traceback.format_exception_only(caught.value)))


def pytorch_errors(folder):
    """Provoke each error that the page quotes from PyTorch and safetensors, and return (heading, traceback) pairs."""
    errors = []

    def provoke(heading, load, *args, **options):
        with pytest.raises(BaseException) as caught:
            load(*args, **options)
        errors.append((heading, "".join(traceback.format_exception(caught.value))))

    def file(content):
        (folder / "file").write_bytes(content)
        return folder / "file"

    model = torch.nn.Linear(2, 3)
    wrapped = {f"module.{key}": value for key, value in model.state_dict().items()}
    provoke("Missing or unexpected keys in load_state_dict", model.load_state_dict, wrapped)
    provoke("Size mismatch", model.load_state_dict, torch.nn.Linear(2, 4).state_dict())
    saved = torch.optim.Adam(model.parameters()).state_dict()
    provoke("Parameter group does not match", torch.optim.Adam([model.weight]).load_state_dict, saved)

    step = folder / "step"
    dcp.save({"w": torch.ones(4)}, checkpoint_id=step)
    provoke("No .metadata", dcp.load, {"w": torch.ones(4)}, checkpoint_id=folder)
    provoke("No .metadata", dcp.load, {"w": torch.ones(4)}, checkpoint_id=folder / "mistyped")
    provoke("Missing key", dcp.load, {"model": {"w": torch.ones(4)}}, checkpoint_id=step)
    provoke("Size mismatch", dcp.load, {"w": torch.ones(2)}, checkpoint_id=step)
    (step / "__0_0.distcp").unlink()
    provoke("A .distcp file is missing", dcp.load, {"w": torch.ones(4)}, checkpoint_id=step)
    megatron = case("megatron", "mcore012_torch_dist_mixed") / "checkpoint"
    provoke("No module named megatron", dcp.load, {"w": torch.ones(4)}, checkpoint_id=megatron)
    provoke("No module named megatron", torch.load, megatron / "common.pt", weights_only=False)

    ckpt = case("nemo", "ckpt_last") / "checkpoint.ckpt"
    torch.save(argparse.Namespace(lr=0.1), folder / "args.pt")
    provoke("Weights only load failed", torch.load, folder / "args.pt")
    provoke("Weights only load failed", torch.load, ckpt)
    provoke("Failed finding central directory", torch.load, file(ckpt.read_bytes()[:2000]))
    provoke("EOFError or Invalid argument from torch.load", torch.load, file(ckpt.read_bytes()[:20000]))
    pointer, web_page = b"version https://git-lfs.github.com/spec/v1\n", b"<!DOCTYPE html>\n"
    provoke("Invalid load key v", torch.load, file(pointer), weights_only=False)
    provoke("Invalid load key or unsupported operand", torch.load, file(pointer))
    for safe in (True, False):
        provoke("Invalid load key or unsupported operand", torch.load, file(web_page), weights_only=safe)
        provoke("EOFError or Invalid argument from torch.load", torch.load, file(b""), weights_only=safe)
    for content in (safetensors.torch.save(model.state_dict())[:-1], b"", pointer, web_page):
        provoke("Error while deserializing header", safetensors.torch.load_file, file(content))
    return errors
