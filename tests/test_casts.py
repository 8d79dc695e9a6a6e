"""A cast that spoils values says so."""

import math

import pytest
import torch

import shardbook
from shardbook import dist_checkpointing as dc
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.models.optimizer import is_optimizer_state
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


def load_as_half(path, values, backend="torch_dist"):
    """Save two halves, and load them as one float16 tensor."""
    halves = [dc.ShardedTensor.from_rank_offsets("w", half, (0, at, 2)) for at, half in enumerate(values.chunk(2))]
    dc.save({"w": halves}, path, (backend, 1))
    return dc.load({"w": dc.ShardedTensor.from_rank_offsets("w", torch.ones_like(values).half())}, path)["w"]


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
@pytest.mark.parametrize("length", [2, 40_000])
def test_a_load_warns_and_goes_on(tmp_path, backend, length):
    values = torch.full((length,), 1e-9)
    with pytest.warns(CheckpointWarning, match="'w' became zero in float16"):
        assert not load_as_half(tmp_path / "small", values, backend).any()
    values[-1] = 7e4
    with pytest.warns(CheckpointWarning, match="'w' has values too large for float16"):
        assert load_as_half(tmp_path / "large", values, backend)[-1] == math.inf


@pytest.mark.parametrize(
    ("values", "expected"), [([1e-9, 2.0], [0, 2]), ([0, -math.inf], [0, -math.inf]), ([0.0, 0], [0, 0])]
)
def test_a_load_that_only_rounds_is_silent(tmp_path, values, expected):
    assert load_as_half(tmp_path, torch.tensor(values)).tolist() == expected


@pytest.mark.parametrize("key", ["optimizer_state", "optim_state_dict", "opt_state", "opt", "optimizer_G", "d_optim"])
def test_adam_s_moments_are_not_cast_whatever_the_optimizer_is_called(tmp_path, key):
    model = torch.nn.Linear(2, 2)
    adam = torch.optim.Adam(model.parameters())
    (model(torch.ones(2)).sum() * 1e-4).backward()
    adam.step()
    torch.save({"model": model.state_dict(), key: adam.state_dict()}, tmp_path / "a.pt")
    shardbook.convert(tmp_path / "a.pt", tmp_path / "b", to="safetensors", dtype="fp16")
    tensors = shardbook.open(tmp_path / "b").tensors
    assert tensors["model.weight"].dtype == torch.float16
    assert torch.equal(tensors[f"{key}.state.1.exp_avg_sq"].read(), adam.state[model.bias]["exp_avg_sq"])


@pytest.mark.parametrize(
    "name",
    ["opt.decoder.layers.0.fc1.weight", "opt", "opt_param_scheduler", "adopt.state.0.weight", "opt.state_proj.weight"],
)
def test_what_only_resembles_an_optimizer_is_not_one(name):
    assert not is_optimizer_state(name)
