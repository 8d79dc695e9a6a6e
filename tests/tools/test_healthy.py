"""What looks like damage and is not: masks, old class names, and the padding of Megatron's optimizer buckets."""

import json
import pickle
from math import inf, nan

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor.metadata import TensorProperties

import shardbook
from corpus import cases
from damage import find, flip, stored, write
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor
from shardbook.models.buckets import bucket_padding

MASK = torch.full((4, 4), -inf).triu(1)
VALUES = torch.arange(1.0, 17).view(4, 4)


def spoiled(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def verdict(path):
    report = shardbook.verify(path)
    return "error" if report.errors else "warning" if report.warnings else "fine"


@pytest.mark.parametrize(
    ("name", "tensor", "expected"),
    [
        ("anything", MASK, "fine"),
        ("attn.bias", MASK.bfloat16(), "fine"),
        ("banned_tokens", spoiled(torch.zeros(50), 3, -inf), "fine"),
        ("best_loss", torch.tensor(inf), "fine"),
        ("observer.max_val", torch.ao.quantization.MinMaxObserver().max_val, "fine"),
        ("alibi.bias", MASK - VALUES, "warning"),
        ("best_losses", torch.tensor([0.5, inf, inf]), "warning"),
        ("bounds", torch.tensor([-inf, inf]), "warning"),
        ("mask", spoiled(MASK, (0, 0), nan), "error"),
        ("loss", torch.tensor(nan), "error"),
        ("w", spoiled(VALUES, (1, 2), -inf), "error"),
        ("w", spoiled(VALUES, 1, torch.tensor([inf, -inf, inf, inf])), "error"),
        ("w", torch.tensor([1j, complex(0, inf)]), "error"),
        ("fc.weight", torch.full((4, 4), -inf), "error"),
        ("fc.bias", torch.tensor([inf]), "error"),
        ("optimizer.state.0.v", torch.full((4,), inf), "error"),
        ("adam.0.exp_avg", MASK, "error"),
    ],
)
def test_infinities(tmp_path, name, tensor, expected):
    assert verdict(write(tmp_path / "saved", {name: tensor})) == expected


def test_a_mask_is_judged_whole_though_its_chunks_are_all_zeros_or_all_infinite(tmp_path):
    rows = [torch.zeros(1, 8), torch.full((1, 8), -inf)]
    state = [ShardedTensor.from_rank_offsets("attn.bias", row, (0, index, 2)) for index, row in enumerate(rows)]
    dist_checkpointing.save({"rows": state}, tmp_path / "saved")
    assert verdict(tmp_path / "saved") == "fine"


@pytest.mark.parametrize("shares", [[1, 1], [0, 1]])
def test_the_mean_of_equal_masks_is_the_mask(tmp_path, shares):
    fixed = {"mask": MASK.half(), "best": torch.tensor(inf)}
    paths = [write(tmp_path / f"step_{step}", fixed | {"alibi": MASK + step}) for step in (2, 4)]
    shardbook.average(paths, tmp_path / "mean", weights=shares)
    write(tmp_path / "expected", fixed | {"alibi": MASK + (3 if shares[0] else 4)})
    assert shardbook.diff(tmp_path / "mean", tmp_path / "expected").equal
    with pytest.raises(shardbook.CheckpointError, match=r"'alibi' in .*step_2 holds NaN or Inf at index \[0, 1\]"):
        shardbook.average([paths[0], write(tmp_path / "step_6", fixed | {"alibi": MASK.T})], tmp_path / "other")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("package", [b"torch.distributed.checkpoint.", b"torch.distributed._shard.checkpoint."])
def test_the_class_names_of_early_pytorch(tmp_path, package):
    dcp.save({"w": VALUES}, checkpoint_id=tmp_path)
    index = tmp_path / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    metadata.state_dict_metadata["w"].properties = TensorProperties(dtype=torch.float32)
    index.write_bytes(pickle.dumps(metadata, protocol=2).replace(b"torch.distributed.checkpoint.", package))
    assert shardbook.verify(tmp_path).errors == ()
    assert torch.equal(shardbook.open(tmp_path).tensors["w"].read(), VALUES)


GROUP, DTYPES = "optimizer.distributed.dp_group_idx_0", (torch.bfloat16, torch.float32)
BUCKET = f"{GROUP}.gbuf_idx_0.dtype_{DTYPES}.bucket_idx_0.exp_avg"
# Four shares of 96. The first cut falls within a parameter, and the last within a gap.
PARAMETERS, SHARES = [(0, 20), (64, 128), (128, 270), (320, 330)], [0, 96, 192, 288, 384]


def save_bucket(path, garbage, changes=()):
    values = torch.full((384,), garbage)
    for start, stop in PARAMETERS:
        values[start:stop] = torch.arange(start, stop) + 1
    for index, value in changes:
        values[index] = value
    cuts = sorted({*SHARES, *(end for parameter in PARAMETERS for end in parameter)})
    state = {
        str(start): ShardedTensor(BUCKET, part, part.dtype, part.shape, (384,), (start,), None)
        for start, part in zip(cuts, values.tensor_split(cuts[1:-1]), strict=False)
    }
    for name, size in {"per_bucket_numel": 384, "per_bucket_numel_unpadded": 330}.items():
        state[name] = ShardedObject(f"{GROUP}.{name}", [{DTYPES: [size]}], (1,), (0,))
    dist_checkpointing.save(state, path)
    return path


@pytest.mark.parametrize("garbage", [nan, 0.0, 1e36])
def test_padding_may_hold_anything(tmp_path, garbage):
    assert verdict(save_bucket(tmp_path / "a", garbage)) == "fine"
    report = shardbook.diff(tmp_path / "a", save_bucket(tmp_path / "b", 7.0))
    assert report.equal and report.largest_error == 0


@pytest.mark.parametrize(("index", "expected"), [(19, "error"), (269, "error"), (329, "error"), (100, "warning")])
def test_values_beside_padding_still_count(tmp_path, index, expected):
    assert verdict(save_bucket(tmp_path / "a", nan, [(index, nan)])) == expected
    report = shardbook.diff(tmp_path / "a", save_bucket(tmp_path / "b", 7.0))
    assert (report.changed[BUCKET].values, report.changed[BUCKET].at) == (1, (index,))


def test_the_checksum_of_padding_is_checked(tmp_path):
    flip(*find(save_bucket(tmp_path / "a", 7.0), torch.full((44,), 7.0)))
    assert "corrupt" in shardbook.verify(tmp_path / "a").errors[0]


@pytest.mark.filterwarnings("ignore::shardbook.errors.CheckpointWarning")
@pytest.mark.parametrize(("changes", "expected"), [([], "warning"), ([(128, nan)], "error")])
def test_a_bucket_whose_chunks_were_joined(tmp_path, changes, expected):
    shardbook.convert(save_bucket(tmp_path / "a", nan, changes), tmp_path / "joined", to="zarr")
    assert verdict(tmp_path / "joined") == expected
    assert shardbook.diff(tmp_path / "joined", save_bucket(tmp_path / "b", 7.0, changes)).equal


REAL_BUCKETS = [*cases("models", "optim_*"), *cases("trainer"), *cases("megatron", "*_dp_resh*")]


@pytest.mark.parametrize("folder", REAL_BUCKETS + cases("megatron", "*bucket*"), ids=lambda each: each.name)
def test_what_megatron_wrote_is_healthy(folder):
    report = shardbook.verify(stored(folder))
    assert report.ok and not [each for each in report.warnings if "bucket_idx" in each]


@pytest.mark.parametrize("folder", cases("models", "optim_*"), ids=lambda each: each.name)
def test_the_padding_is_what_megatron_gave_to_no_parameter(folder):
    checkpoint, about = shardbook.open(stored(folder)), json.loads((folder / "about.json").read_text())
    found = bucket_padding(checkpoint)
    assert len(found) == 3 * len(about["bucket_ranges"])
    for name, padding in found.items():
        ranges = about["bucket_ranges"][name.replace(f".dtype_{DTYPES}", "").rpartition(".")[0]].values()
        unused = set(range(checkpoint.tensors[name].numel)).difference(*(range(*each) for each in ranges))
        assert {box.offset[0] + index for box in padding.certain for index in range(box.numel)} == unused
