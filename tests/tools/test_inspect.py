import dataclasses
import json
import shutil
import xml.etree.ElementTree as ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case, cases
from shardbook.cli.main import main
from shardbook.storage.record import Record

MIXED = case("megatron", "mcore019_torch_dist_mixed") / "checkpoint"
GPT = case("megatron", "mcore012_torch_dist_gpt_tp2_dp2_model_space") / "checkpoint"


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["inspect", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def file_of(tmp_path, names):
    save_file({name: torch.zeros(2) for name in names}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def listed_names(report):
    return [line.split()[0] for line in str(report).split("\n\n")[1].splitlines()[1:]]


@pytest.mark.parametrize("folder", cases("megatron"), ids=lambda folder: folder.name)
def test_megatron_cases_agree_with_their_notes(folder):
    about, expected = json.loads((folder / "about.json").read_text()), load_file(folder / "expected.safetensors")
    report = shardbook.inspect(folder / "checkpoint")
    assert report.format == about["backend"].removeprefix("plain_")
    assert report.step == about.get("common_state", {}).get("iteration")
    assert {each.name: (each.shape, f"torch.{each.dtype}") for each in report.tensors} == {
        name: (tuple(tensor.shape), str(tensor.dtype)) for name, tensor in expected.items()
    }
    weights = [tensor for name, tensor in expected.items() if not name.startswith("optimizer.")]
    assert report.weight_values == sum(tensor.numel() for tensor in weights)
    assert report.weight_bytes + report.optimizer_bytes == sum(tensor.nbytes for tensor in expected.values())
    assert sum(report.objects.values()) == len(about.get("sharded_objects") or about.get("bytes_items", ()))
    if "fully_" in (name := about["layout"].get("optimizer") or "") or name.startswith("dp_"):
        assert report.optimizer.name == name


@pytest.mark.parametrize("folder", cases("deepspeed") + cases("nemo", "*nemo_*"), ids=lambda folder: folder.name)
def test_other_formats_print_as_text_and_json(folder, capsys):
    (path,) = folder.glob("checkpoint*")
    checkpoint = shardbook.open(path)
    status, out, _ = command(capsys, path, "--json")
    assert status == 0
    assert [each["name"] for each in json.loads(out)["tensors"]] == list(checkpoint.tensors)
    assert json.loads(out)["artifacts"] == {name: file.size for name, file in checkpoint.artifacts.items()}
    assert f" {checkpoint.format}\n" in command(capsys, path)[1]


def test_sharding_in_words():
    found = {each.name: (each.grid, each.sharding) for each in shardbook.inspect(MIXED).tensors}
    assert found["cols"] == ((1, 2), "split 1 x 2")
    assert found["cube"] == ((2, 1, 2), "split 2 x 1 x 2")
    assert found["uneven"] == ((4, 1), "split 4 x 1, uneven")
    assert found["replicated"] == ((1,), "whole")
    assert found["scalar"] == ((), "whole")
    flattened = case("megatron", "mcore008_torch_dist_flattened_tp2_dp3") / "checkpoint"
    (example,) = shardbook.inspect(flattened, tensors="spec_example").tensors
    assert (example.shape, example.grid, example.sharding) == ((2, 6), None, "8 pieces")


def test_optimizer_state_takes_a_row_for_each_kind_unless_picked():
    report = shardbook.inspect(GPT)
    assert report.optimizer.can_change == ("TP", "PP", "DP")
    assert "fully_sharded_model_space: TP, PP and DP may change" in str(report)
    assert listed_names(report)[9:] == [f"optimizer.state.{kind}.*" for kind in ("exp_avg", "exp_avg_sq", "fp32_param")]
    assert listed_names(shardbook.inspect(GPT, tensors="exp_avg.*fc?.weight")) == [
        "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc1.weight",
        "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc2.weight",
    ]


def test_tied_tensors_count_once(tmp_path):
    table = torch.zeros(5, 3)
    torch.save({"embed": table, "head": table}, tmp_path / "model.pt")
    report = shardbook.inspect(tmp_path / "model.pt")
    assert (report.weight_values, report.weight_bytes) == (15, 60)
    assert "tied to embed" in str(report)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ([f"layers.{i}.fc1" for i in range(12)], ["layers.{0..11}.fc1"]),
        ([f"{i}.experts.{e}" for i in (1, 2) for e in range(3)], ["{1..2}.experts.{0..2}"]),
        (["layers.10.w", "layers.0.w", "layers.2.w"], ["layers.0.w", "layers.2.w", "layers.10.w"]),
        (["0.e.0", "0.e.1", "1.e.0"], ["0.e.0", "0.e.1", "1.e.0"]),
        (["a.0", "a.00", "a.2"], ["a.00", "a.0", "a.2"]),
        (["fc1", "fc2"], ["fc1", "fc2"]),
    ],
)
def test_layers_fold_into_one_row_only_when_none_is_missing(tmp_path, names, rows):
    assert listed_names(shardbook.inspect(file_of(tmp_path, names))) == rows


def test_no_tensor_data_is_read(tmp_path, monkeypatch):
    shutil.copytree(GPT, tmp_path / "ckpt")
    for file in (tmp_path / "ckpt").glob("*.distcp"):
        file.write_bytes(bytes(file.stat().st_size))
    assert shardbook.inspect(tmp_path / "ckpt") == dataclasses.replace(
        shardbook.inspect(GPT), path=str(tmp_path / "ckpt")
    )
    monkeypatch.delattr(Record, "read_into")
    assert shardbook.inspect(file_of(tmp_path, ["w"])).weight_values == 2


def test_names_stay_text_in_the_terminal_and_the_picture(tmp_path, capsys):
    path = file_of(tmp_path, ["\x1b[2J<script>$\\nope$\nformat  fake"])
    status, out, _ = command(capsys, path, "--plot", tmp_path / "out.SVG")
    assert status == 0 and "\x1b" not in out and "\nformat  fake" not in out
    assert not [each for each in ElementTree.parse(tmp_path / "out.SVG").iter() if each.tag.endswith("script")]


def test_the_picture_has_each_writing_rank_in_its_colour(tmp_path):
    from shardbook.drawing import rank_colour

    shardbook.inspect(MIXED, tensors="vector", plot=tmp_path / "out.svg")
    picture = (tmp_path / "out.svg").read_text()
    assert [rank_colour(rank) in picture for rank in range(5)] == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tensors", "nothing"], "No tensor matches 'nothing'. There are: vector"),
        (["--plot", "picture.txt"], "must end in one of .png, .svg, .pdf"),
        (["--plot", "no/such/folder.png"], "Cannot write the picture"),
    ],
)
def test_bad_usage(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = command(capsys, MIXED, *arguments)
    assert (status, out) == (2, "") and message in error
    assert not list(tmp_path.iterdir())
