"""megatron-core 0.12.3, which still has zarr and flattened tensors, and Shardbook load each other's checkpoints."""

import pytest

import shardbook
from portable_script import UNFLATTENED, check_loaded, run, same
from real_megatron import PeerError, megatron

DIRECTIONS = [("shardbook", "megatron012"), ("megatron012", "shardbook")]


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
@pytest.mark.parametrize(("writer", "reader"), DIRECTIONS)
def test_saved_on_three_ranks_and_loaded_on_two(tmp_path, writer, reader, backend):
    run(writer, "save", 3, tmp_path / "ckpt", backend)
    assert shardbook.open(tmp_path / "ckpt").format == backend
    check_loaded(run(reader, "load", 2, tmp_path / "ckpt", backend, 3), backend)


@pytest.mark.parametrize(
    ("writer", "reader", "backend"),
    [
        ("shardbook", "megatron012", "zarr"),
        ("megatron012", "shardbook", "zarr"),
        ("megatron012", "shardbook", "torch_dist"),
    ],
)
def test_flattened_slices(tmp_path, writer, reader, backend):
    run(writer, "save_flattened", 6, tmp_path / "ckpt", backend)
    slices = run(reader, "load_flattened", 6, tmp_path / "ckpt")
    assert [each["example"].tolist() for each in slices] == [[0, 1], [3, 4], [2, 6], [5, 9], [7, 8], [10, 11]]
    assert [each["vector"].tolist() for each in slices] == [[0, 1, 2, 3, 4], [7, 8, 9, 10, 11], [5], [12], [6], [13]]
    assert [each["cube"].tolist() for each in slices[2:4]] == [[1, 4, 5, 8, 9, 12], [3, 6, 7, 10, 11, 14]]


def test_our_flattened_torch_dist_loads_whole_but_not_in_flattened_slices(tmp_path):
    run("shardbook", "save_flattened", 6, tmp_path / "ckpt", "torch_dist")
    assert same(megatron("megatron012").load(tmp_path / "ckpt").tensors, UNFLATTENED)
    with pytest.raises(PeerError, match="XXX"):
        run("megatron012", "load_flattened", 6, tmp_path / "ckpt")


def test_unusual_requests_get_the_same_answers(tmp_path):
    run("shardbook", "save", 2, tmp_path / "ckpt", "torch_dist")
    (ours,), (theirs,) = (run(library, "corner_cases", 1, tmp_path / "ckpt") for library in DIRECTIONS[0])
    assert {case: (ours[case], theirs[case]) for case in theirs if not same(ours[case], theirs[case])} == {}
    assert theirs["other shape"] == "refused" and theirs["padded"].shape == (16, 2)
