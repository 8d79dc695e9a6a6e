"""megatron-core 0.19.2 and Shardbook run the same script, and load each other's checkpoints at another world size."""

import pytest

from portable_script import OUR_SOURCE, SOURCE, UNFLATTENED, check_loaded, run, same
from real_megatron import megatron

LIBRARIES = ["shardbook", "megatron019"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for library in LIBRARIES:
        run(library, "save", 4, folder / library, "torch_dist")
    return folder


def test_only_the_imports_differ():
    changed = [
        ours for theirs, ours in zip(SOURCE.splitlines(), OUR_SOURCE.splitlines(), strict=True) if ours != theirs
    ]
    assert changed and all(line.startswith("from shardbook") for line in changed)
    assert "megatron.core" not in OUR_SOURCE


@pytest.mark.parametrize("reader", LIBRARIES)
@pytest.mark.parametrize("writer", LIBRARIES)
def test_saved_on_four_ranks_and_loaded_on_three(saved, writer, reader):
    check_loaded(run(reader, "load", 3, saved / writer, "torch_dist", 4), "torch_dist")


@pytest.mark.parametrize(("writer", "reader"), [LIBRARIES, LIBRARIES[::-1]])
def test_fully_parallel_save(tmp_path, writer, reader):
    run(writer, "save", 3, tmp_path / "ckpt", "torch_dist", True)
    check_loaded(run(reader, "load", 2, tmp_path / "ckpt", "torch_dist", 3), "torch_dist")


def test_our_flattened_state_comes_back_in_its_logical_shape(tmp_path):
    run("shardbook", "save_flattened", 6, tmp_path / "ckpt", "torch_dist")
    assert same(megatron().load(tmp_path / "ckpt").tensors, UNFLATTENED)
