"""Tensors that are not dense arrays of numbers get a right result or a clear refusal."""

import argparse
import zipfile

import pytest
import torch

import shardbook
from shardbook import dist_checkpointing as dc
from shardbook.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*(deprecated|beta|prototype|invariant)")
needs_fp4 = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this PyTorch has no FP4")
DENSE = torch.eye(2, 3)


def saved(path, value):
    torch.save({"layer.weight": value, "layer.bias": torch.ones(2)}, path)
    return path


def refusal(function, *args, **options):
    with pytest.raises(CheckpointError) as caught:
        function(*args, **options)
    assert not isinstance(caught.value, DamagedCheckpointError)
    return str(caught.value)


def fp4(*codes):
    return torch.tensor(codes, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


@needs_fp4
def test_fp4_is_verified_and_compared_by_value(tmp_path):
    # In E2M1, code 7 is 6.0, code 15 is -6.0, code 1 is 0.5 and code 8 is -0.0. The low four bits come first.
    a = saved(tmp_path / "a.pt", fp4(0xFF, 0x72, 0x00, 0x30))
    b = saved(tmp_path / "b.pt", fp4(0xFF, 0xF2, 0x08, 0x31))
    assert shardbook.verify(a).ok
    change = shardbook.diff(a, b).changed["layer.weight"]
    assert (change.values, change.largest_error, change.at) == (2, 12.0, (1,))
    assert shardbook.diff(a, b, atol=0.5).changed["layer.weight"].values == 1


@needs_fp4
def test_fp4_is_resharded_but_not_cast(tmp_path):
    def shard(data, *place):
        return dc.ShardedTensor.from_rank_offsets("w", data, *place)

    dc.save({"w": [shard(fp4([1], [3]), (1, 0, 2)), shard(fp4([2], [4]), (1, 1, 2))]}, tmp_path)
    assert dc.load({"w": shard(fp4([0, 0], [0, 0]))}, tmp_path)["w"].view(torch.uint8).tolist() == [[1, 2], [3, 4]]
    assert "cannot be cast from float4" in refusal(dc.load, {"w": shard(torch.zeros(2, 2))}, tmp_path)


def test_bare_bits_are_equal_or_refused(tmp_path):
    a, b = (saved(tmp_path / f"{n}.pt", torch.full((4,), n, dtype=torch.uint8).view(torch.bits8)) for n in (1, 2))
    assert shardbook.diff(a, a).equal
    assert "bits8" in refusal(shardbook.diff, a, b)


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32", "quint4x2"])
def test_quantized_dtypes_are_refused_by_name(tmp_path, dtype):
    path = saved(tmp_path / "q.pt", torch.quantize_per_tensor(DENSE, 0.1, 0, getattr(torch, dtype)))
    assert f"torch.{dtype}." in refusal(shardbook.verify, path)


def test_an_ordinary_zip_is_not_called_damaged(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("config.json", "{}")
    assert "it holds config.json. If a checkpoint is inside, unpack" in refusal(shardbook.open, tmp_path / "model.zip")


def test_a_torch_file_that_lost_its_pickle_is(tmp_path):
    path = saved(tmp_path / "a.pt", DENSE)
    path.write_bytes(path.read_bytes().replace(b"data.pkl", b"data.pkm"))
    with pytest.raises(DamagedCheckpointError, match="no entry data.pkl"):
        shardbook.open(path)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes = codes
        return self

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return NotImplemented


@pytest.mark.parametrize("in_lightning", [False, True])
@pytest.mark.parametrize(
    ("make", "kind", "shape"),
    [
        (DENSE.to_sparse, "sparse tensor", (2, 3)),
        (DENSE.to_sparse_csr, "sparse tensor", (2, 3)),
        (lambda: torch.nested.nested_tensor([DENSE, DENSE[:1]]), "nested tensor", (9,)),
        (lambda: DENSE.to("meta"), "meta tensor", (2, 3)),
        (lambda: Wrapper(DENSE.byte()), "Wrapper", (2, 3)),
    ],
)
def test_a_tensor_that_cannot_be_read_is_listed_and_never_skipped(tmp_path, make, kind, shape, in_lightning):
    state = {"w": make(), "b": torch.ones(2)}
    torch.save({"state_dict": state} if in_lightning else state, path := tmp_path / "a.pt")
    tensor = shardbook.open(path).tensors["w"]
    assert (tensor.shape, tensor.dtype) == (shape, torch.float32)
    report = shardbook.verify(path)
    assert report.ok and "can read them: w." in str(report)
    for message in (
        refusal(shardbook.diff, path, path),
        refusal(shardbook.convert, path, tmp_path / "out", to="safetensors"),
    ):
        assert "'w' in" in message and f"{kind}, whose values cannot be read" in message
    assert not (tmp_path / "out").exists()


def test_a_sparse_tensor_is_carried_into_another_ckpt(tmp_path):
    shardbook.convert(saved(tmp_path / "a.pt", DENSE.to_sparse()), tmp_path / "b.ckpt", to="ckpt")
    assert torch.equal(torch.load(tmp_path / "b.ckpt")["state_dict"]["layer.weight"].to_dense(), DENSE)


def test_damage_inside_a_sparse_tensor_is_found(tmp_path):
    path = saved(tmp_path / "a.pt", (1234.5 * DENSE).to_sparse())
    path.write_bytes(path.read_bytes().replace(torch.tensor(1234.5).numpy().tobytes(), bytes(4)))
    assert "CRC-32" in shardbook.verify(path).errors[0]


@pytest.mark.parametrize(
    ("value", "kind"),
    [(torch.nn.Linear(2, 2), "Linear"), (argparse.Namespace(ema=DENSE), "Namespace"), ([[DENSE]], "list")],
)
def test_weights_hidden_in_an_object_are_reported(tmp_path, value, kind):
    with pytest.warns(CheckpointWarning, match=rf"'layer.weight' in .*{kind} with tensors inside"):
        shardbook.open(saved(tmp_path / "a.pt", value))


def save_as_one_rank(folder):
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    saved(folder / "DTensor.pt", DTensor.from_local(DENSE, init_device_mesh("cpu", (1,)), [Shard(0)]))
    saved(folder / "ShardedTensor.pt", sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 2, 3))


def test_one_rank_s_file_is_refused_by_name(tmp_path):
    shardbook.launch(save_as_one_rank, 1, tmp_path)
    for kind in ("DTensor", "ShardedTensor"):
        assert f"holds {kind}s, so it has only one rank's part" in refusal(shardbook.open, tmp_path / f"{kind}.pt")
