"""Checkpoints written by the real tools: the cases in tests/data, or the whole corpus that SHARDBOOK_CORPUS names."""

import fnmatch
import os
from pathlib import Path

import torch

BUNDLED = Path(__file__).parent / "data" / "corpus"
ROOT = Path(os.environ.get("SHARDBOOK_CORPUS") or BUNDLED).absolute()


def cases(family, pattern="*"):
    """The folders of one family's cases, for `pytest.mark.parametrize(..., ids=lambda case: case.name)`."""
    return sorted(path for path in (ROOT / family).glob("*/") if fnmatch.fnmatch(path.name, pattern))


def case(family, name):
    """The folder of a case that is always there."""
    path = BUNDLED / family / name
    assert path.is_dir(), f"{name} is not among the bundled cases"
    return path


def same_bits(first, second):
    """Whether two tensors have the same dtype, shape and bytes."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    first, second = (
        each.detach().cpu().flatten().clone(memory_format=torch.contiguous_format) for each in (first, second)
    )
    return first.numel() == 0 or torch.equal(first.view(torch.uint8), second.view(torch.uint8))
