import json
import shutil

import pytest
from safetensors.torch import load_file

import shardbook
from corpus import case, same_bits
from shardbook.cli.main import main
from shardbook.errors import CheckpointError, DamagedCheckpointError

MEGATRON = case("megatron", "mcore019_torch_dist_mixed")
ZERO = case("deepspeed", "zero3_ws3_bf16_subgroups")
#: A case, and whether a file is one that the second node wrote.
SPLITS = {
    "torch_dist": (MEGATRON, lambda name: name.startswith(("__2_", "__3_"))),
    "dcp": (case("megatron", "torch213_dcp_fsdp2_uneven"), lambda name: name.startswith(("__2_", "__3_"))),
    "zarr": (case("megatron", "mcore012_zarr_mixed"), lambda name: name.startswith(("1", "shard_1"))),
    "zero": (ZERO, lambda name: "rank_2_" in name),
}


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def split(format, tmp_path):
    source, on_second_node = SPLITS[format]
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    for name, data in files_in(source / "checkpoint").items():
        file = nodes[on_second_node(name.rpartition("/")[2])] / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    return nodes


@pytest.mark.parametrize("format", SPLITS)
def test_the_joined_folder_is_the_original(format, tmp_path):
    nodes = split(format, tmp_path)
    before = [files_in(node) for node in nodes]
    for node in nodes:
        with pytest.raises(CheckpointError):
            shardbook.open(node)
    report = shardbook.join(nodes, tmp_path / "whole")

    written = files_in(tmp_path / "whole")
    del written["shardbook.json"]
    assert written == files_in(shardbook.open(SPLITS[format][0] / "checkpoint").location.path)
    assert next(iter(report.lacks.values())) == sorted(name.removeprefix("global_step3/") for name in before[1])
    assert [files_in(node) for node in nodes] == before
    assert shardbook.verify(tmp_path / "whole").ok
    joined = shardbook.open(tmp_path / "whole")
    assert joined.format == format
    for name, expected in load_file(SPLITS[format][0] / "expected.safetensors").items():
        assert same_bits(joined.tensors[name].read(), expected)


@pytest.mark.parametrize("format", SPLITS)
def test_a_file_that_no_node_has_is_named(format, tmp_path):
    nodes = split(format, tmp_path)
    lost = min(name for name, data in files_in(nodes[1]).items() if data and "shard_" not in name)
    (nodes[1] / lost).unlink()
    with pytest.raises(DamagedCheckpointError, match=lost.removeprefix("global_step3/")) as refusal:
        shardbook.join(nodes, tmp_path / "whole")
    assert "node1 lacks" in str(refusal.value) and "shardbook join" not in str(refusal.value)
    assert not (tmp_path / "whole").exists()


def test_every_file_of_a_forgotten_node_is_named(tmp_path):
    with pytest.raises(DamagedCheckpointError, match=r"No folder has __2_0\.distcp, __3_0\.distcp"):
        shardbook.join(split("torch_dist", tmp_path)[:1])


def test_without_the_first_node_the_marker_is_named(tmp_path):
    with pytest.raises(DamagedCheckpointError, match=r"metadata\.json, which is written last, is missing"):
        shardbook.join(split("torch_dist", tmp_path)[1:])


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_copies_of_a_file_must_be_equal(tmp_path):
    nodes = split("torch_dist", tmp_path)
    shutil.copy(nodes[0] / "__1_0.distcp", nodes[1])
    assert shardbook.join(nodes).files == 7
    for damage in (flip_a_bit, lambda file: file.write_bytes(b"short")):
        damage(nodes[1] / "__1_0.distcp")
        with pytest.raises(CheckpointError, match=r"node0/__1_0\.distcp and .*node1/__1_0\.distcp differ"):
            shardbook.join(nodes, tmp_path / "whole")
    assert sorted(tmp_path.iterdir()) == nodes


def test_a_corrupt_shard_leaves_no_output(tmp_path):
    nodes = split("torch_dist", tmp_path)
    flip_a_bit(nodes[1] / "__3_0.distcp")
    with pytest.raises(DamagedCheckpointError, match=r"node1/__3_0\.distcp"):
        shardbook.join(nodes, tmp_path / "whole")
    assert sorted(tmp_path.iterdir()) == nodes


def test_folders_named_for_different_steps_are_refused(tmp_path):
    first, second = split("torch_dist", tmp_path)
    with pytest.raises(CheckpointError, match="different steps"):
        shardbook.join([first.rename(tmp_path / "iter_0000100"), second.rename(tmp_path / "iter_0000200")])


@pytest.mark.parametrize("format", ["torch_dist", "zero"])
def test_nothing_is_replaced_unasked(format, tmp_path):
    nodes = split(format, tmp_path)
    shardbook.join(nodes, tmp_path / "whole")
    with pytest.raises(CheckpointError, match="already exists"):
        shardbook.join(nodes, tmp_path / "whole")
    shardbook.join(nodes, tmp_path / "whole", overwrite=True)
    with pytest.raises(CheckpointError, match="would replace the input"):
        shardbook.join(nodes, nodes[0], overwrite=True)


@pytest.mark.parametrize(
    ("folders", "message"), [([], "Give a list"), ("a", "Give a list"), (["nowhere"], "not exist")]
)
def test_bad_arguments(folders, message):
    with pytest.raises(CheckpointError, match=message):
        shardbook.join(folders)


def test_the_command(tmp_path, capsys, monkeypatch):
    split("torch_dist", tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["join", *arguments])
        return exit.value.code, "".join(capsys.readouterr())

    status, text = run("node0/", "node1")
    assert status == 0 and "node0 lacks 2 files: __2_0.distcp, __3_0.distcp" in text
    assert len(list(tmp_path.iterdir())) == 2
    status, text = run("node0", "node1", "-o", "whole", "--json")
    assert status == 0 and json.loads(text)["verification"]["ok"]
    assert run("node0", "-o", "other")[0] == 2
