"""megatron-core 0.12.3, which still has zarr and flattened tensors, and Shardbook load each other's checkpoints."""

import pytest
from safetensors.torch import load_file

import shardbook
from corpus import case
from error_page import quoted
from portable_script import UNFLATTENED, check_loaded, run, same
from real_megatron import megatron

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
    with quoted("No attribute mcore_data"):
        run("megatron012", "load_flattened", 6, tmp_path / "ckpt")


def test_a_checkpoint_of_0_19_loads_only_once_it_is_converted(tmp_path):
    folder = case("megatron", "mcore019_torch_dist_mixed")
    with quoted("Common file does not exist"):
        megatron("megatron012").load(folder / "checkpoint")
    shardbook.convert(folder / "checkpoint", tmp_path / "old", to="torch_dist")
    assert same(megatron("megatron012").load(tmp_path / "old").tensors, load_file(folder / "expected.safetensors"))


def test_which_others_it_loads():
    for name in ("mcore012_torch_dist_mixed", "mcore012_zarr_mixed"):
        folder = case("megatron", name)
        assert same(
            megatron("megatron012").load(folder / "checkpoint").tensors, load_file(folder / "expected.safetensors")
        )
    with quoted("Not a distributed checkpoint"):
        megatron("megatron012").load(case("megatron", "torch213_dcp_fsdp2_uneven") / "checkpoint")


def test_unusual_requests_get_the_same_answers(tmp_path):
    run("shardbook", "save", 2, tmp_path / "ckpt", "torch_dist")
    (ours,), (theirs,) = (run(library, "corner_cases", 1, tmp_path / "ckpt") for library in DIRECTIONS[0])
    assert {name: (ours[name], theirs[name]) for name in theirs if not same(ours[name], theirs[name])} == {}
    assert theirs["other shape"] == "refused" and theirs["padded"].shape == (16, 2)
