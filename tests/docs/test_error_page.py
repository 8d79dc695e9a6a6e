"""The messages of PyTorch that the error page quotes. The other tools' are provoked in tests/interop."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from corpus import case
from error_page import PAGE, quoted

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the page quotes PyTorch 2.13")
def test_distributed_checkpoints(tmp_path):
    dcp.save({"w": torch.ones(4)}, checkpoint_id=tmp_path)
    with quoted("Missing key"):
        dcp.load({"model": {"w": torch.ones(4)}}, checkpoint_id=tmp_path)
    with quoted("Size mismatch"):
        dcp.load({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    (tmp_path / "__0_0.distcp").unlink()
    with quoted("A .distcp file is missing"):
        dcp.load({"w": torch.ones(4)}, checkpoint_id=tmp_path)
    with quoted("No module named megatron"):
        dcp.load({"w": torch.ones(4)}, checkpoint_id=case("megatron", "mcore012_torch_dist_mixed") / "checkpoint")


def test_single_files(tmp_path):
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
    tests = "".join(file.read_text() for file in Path(__file__).parents[1].rglob("test_*.py"))
    headings = re.findall(r"^### (.*)", PAGE.read_text(), re.MULTILINE)
    assert headings and [heading for heading in headings if f'"{heading}"' not in tests] == []
