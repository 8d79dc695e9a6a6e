"""A cast that spoils values says so."""

import math

import pytest
import torch

from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.tensors import BLOCK_BYTES, checked_cast, in_memory

pytestmark = pytest.mark.filterwarnings("error")


def cast(values, source, target):
    return checked_cast(in_memory(torch.as_tensor(values, dtype=source)), target, "w")


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (65520.0, torch.float32, torch.float16),
        (-7e4, torch.bfloat16, torch.float16),
        (torch.finfo(torch.float32).min, torch.float32, torch.bfloat16),
        (1e39, torch.float64, torch.float32),
        (70000, torch.int32, torch.float16),
        (600.0, torch.float16, torch.float8_e4m3fn),
        (300.0, torch.float16, torch.float8_e4m3fnuz),
        (2**32 + 1, torch.int64, torch.int32),
        (-1, torch.int8, torch.uint8),
    ],
)
def test_an_overflow_is_refused(value, source, target):
    with pytest.raises(CheckpointError, match=f"w has values too large for {str(target)[6:]}"):
        cast([1, value], source, target).read()


def test_an_overflow_is_found_beside_nan():
    with pytest.raises(CheckpointError, match="too large"):
        cast([math.nan, 7e4], torch.float32, torch.float16).read()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([65519.0, -65519.0], [65504.0, -65504.0]),
        ([-math.inf, 0.5], [-math.inf, 0.5]),
        ([1e-9, 0.5], [0.0, 0.5]),
        ([0.0, -0.0], [0.0, 0.0]),
        ([], []),
    ],
)
def test_rounding_masks_and_zeros_pass_in_silence(values, expected):
    assert cast(values, torch.float32, torch.float16).read().tolist() == expected


def test_a_tensor_that_becomes_all_zero_is_reported_once():
    values = torch.full((2 * BLOCK_BYTES,), -1e-9)
    with pytest.warns(CheckpointWarning, match="Every value of w became zero in float16") as caught:
        assert not any(block.any() for _, block in cast(values, torch.float32, torch.float16).blocks())
    assert len(caught) == 1


def test_one_value_left_in_a_later_block_is_enough():
    values = torch.full((2 * BLOCK_BYTES,), 1e-9)
    values[-1] = 1
    assert cast(values, torch.float32, torch.float16).read().sum() == 1
