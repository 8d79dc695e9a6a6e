import json

import pytest
import safetensors.torch
import torch

import shardbook
from corpus import case, cases
from damage import WRITTEN_FORMATS, command, find, flip, stored, weights, write
from shardbook.team import Team
from shardbook.tools.diff import Change

GPT = case("nemo", "gpt_sharded_torch_dist")
pytestmark = pytest.mark.filterwarnings("ignore::shardbook.errors.CheckpointWarning")


def compare(folder, a, b, **options):
    return shardbook.diff(write(folder / "a", a, overwrite=True), write(folder / "b", b, overwrite=True), **options)


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_the_format_makes_no_difference(tmp_path, capsys, format):
    safetensors.torch.save_file(weights(), tmp_path / "a")
    status, out, _ = command(capsys, "diff", tmp_path / "a", write(tmp_path / "b", weights(), format))
    assert status == 0 and out.endswith("EQUAL: 3 tensors compared.\n")


@pytest.mark.parametrize("folder", cases("megatron"), ids=lambda each: each.name)
def test_real_checkpoints_equal_their_expected_tensors(folder):
    assert shardbook.diff(stored(folder), folder / "expected.safetensors").equal


def test_every_kind_of_difference(tmp_path, capsys):
    same = torch.arange(4000.0).view(40, 100)
    changed = same.clone()
    changed[3, 4] += 0.25
    changed[38, 7] -= 2
    a = {"same": same, "changed": same + 1, "shape": torch.ones(2, 3), "dtype": torch.ones(2), "mine": torch.rand(2)}
    b = {"same": same, "changed": changed + 1, "shape": torch.ones(3, 2), "dtype": torch.ones(2).half()}
    write(tmp_path / "a", a, config={"rope": {"base": 1e4}, "size": 1}, common={"iteration": 1})
    write(tmp_path / "b", b, "zarr", config={"rope": {"base": 5e5}, "size": 1.0}, common={"iteration": 2})
    status, out, _ = command(capsys, "diff", tmp_path / "a", tmp_path / "b", "--json", "--max-memory", "4096")
    report = json.loads(out)
    assert (status, report["equal"], report["only_in_a"], report["only_in_b"]) == (1, False, {"weights": ["mine"]}, {})
    assert report["changed"] == {"changed": {"values": 2, "of": 4000, "largest_error": 2, "at": [38, 7]}}
    assert (report["shapes"], report["dtypes"]) == ({"shape": ["[2, 3]", "[3, 2]"]}, {"dtype": ["float32", "float16"]})
    assert (report["config"], report["common"]) == ({"rope.base": ["10000.0", "500000.0"]}, {"iteration": ["1", "2"]})


def test_tolerances(tmp_path):
    a, b = {"w": torch.tensor([1.0, 100.0])}, {"w": torch.tensor([1.125, 101.0]).bfloat16()}
    assert compare(tmp_path, a, b, atol=0.5).changed == {"w": Change(1, 2, 1.0, (1,))}
    assert compare(tmp_path, a, b, rtol=0.01).changed == {"w": Change(1, 2, 0.125, (0,))}
    report = compare(tmp_path, a, b, atol=0.125, rtol=0.01)
    assert report.equal and str(report).endswith("EQUAL within the tolerance: 1 tensor compared, largest error 1.")
    assert not compare(tmp_path, {"w": b["w"].float()}, b).equal


@pytest.mark.parametrize(
    ("a", "b", "change"),
    [
        (torch.tensor([float("nan"), float("inf"), 0.0]), torch.tensor([-float("nan"), float("inf"), -0.0]), None),
        (torch.tensor([1.0, float("nan")]), torch.tensor([1.0, 2.0]), Change(1, 2, None, (1,))),
        (torch.tensor(float("inf")), torch.tensor(-float("inf")), Change(1, 1, None, ())),
        (torch.tensor([2**62]), torch.tensor([2**62 + 1]), Change(1, 1, 1, (0,))),
        (torch.tensor([True, False]), torch.tensor([True, True]), Change(1, 2, 1, (1,))),
        (torch.tensor([3 + 4j]), torch.tensor([0j]), Change(1, 1, 5, (0,))),
        (torch.ones(1).to(torch.float8_e4m3fn), torch.zeros(1).to(torch.float8_e4m3fn), Change(1, 1, 1, (0,))),
        (torch.ones(0, 2), torch.ones(0, 2), None),
    ],
)
def test_odd_values(tmp_path, a, b, change):
    assert compare(tmp_path, {"w": a}, {"w": b}).changed.get("w") == change


def test_layers_in_the_wrong_place_are_pointed_out(tmp_path):
    layers = torch.arange(4.0)[:, None].repeat(1, 6)
    name = "decoder.layers.mlp.weight"
    report = compare(tmp_path, {name: layers}, {name: layers[[0, 1, 0, 1]]})
    assert report.moved == ((f"{name}[0]", f"{name}[2]"), (f"{name}[1]", f"{name}[3]"))
    norms = {f"norm{index}": torch.ones(6) for index in range(3)}
    report = compare(
        tmp_path, norms | {"gate": layers[2], "up": layers[3]}, norms | {"gate": layers[3], "up": layers[2]}
    )
    assert report.moved == (("gate", "up"), ("up", "gate"))


def test_tensors_that_only_look_alike_are_not_paired(tmp_path):
    a = torch.arange(200.0)
    assert compare(tmp_path, {"old": a}, {"new": a.clone()}).moved == (("old", "new"),)
    assert compare(tmp_path, {"old": a}, {"new": a.clamp(max=198)}).moved == ()


def test_missing_weights_optimizer_state_and_extra_state_are_reported_apart(tmp_path):
    tensors = {name: torch.rand(2) for name in ("a.weight", "b.weight", "optimizer.state.exp_avg.a.weight")}
    whole = write(tmp_path / "whole", tensors, objects={"a._extra_state/shard_0_1": None})
    part = write(tmp_path / "part", {"a.weight": tensors["a.weight"]})
    expected = {"weights": ["b.weight"], "extra state": ["a._extra_state"]}
    assert shardbook.diff(part, whole, no_optimizer=True).only_in_b == expected
    assert shardbook.diff(whole, part).only_in_a == expected | {"optimizer state": [*tensors][2:]}


def test_stacked_and_singleton_layers_are_equal(tmp_path):
    fc1 = torch.rand(2, 6, 4)
    parts = {"w": slice(0, 3), "v": slice(3, 6)}
    singletons = {
        f"module.decoder.layers.{layer}.mlp.linear_fc1.weight_{half}": fc1[layer, rows]
        for layer in range(2)
        for half, rows in parts.items()
    }
    report = compare(tmp_path, {"decoder.layers.mlp.linear_fc1.weight": fc1}, singletons)
    assert report.equal and report.compared == 2


def test_names_are_matched_through_the_model_tables(tmp_path):
    shardbook.convert(stored(GPT), tmp_path / "hf", to="hf")
    shardbook.convert(tmp_path / "hf", tmp_path / "ranks.nemo", to="nemo", tp=2, pp=2)
    shardbook.convert(tmp_path / "hf", tmp_path / "megatron", to="torch_dist")
    for other in (GPT / "hf_weights.safetensors", tmp_path / "hf", tmp_path / "ranks.nemo", tmp_path / "megatron"):
        assert shardbook.diff(stored(GPT), other).equal, other
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    (tmp_path / "hf" / "config.json").write_text(json.dumps(config | {"rope_theta": 123.0}))
    (tmp_path / "hf" / "shardbook.json").unlink()
    report = shardbook.diff(stored(GPT), tmp_path / "hf")
    assert not report.equal and not report.changed and list(report.config) == ["rope_theta"]


def test_a_qnemo_is_compared_by_its_dequantized_weights():
    folder = case("nemo", "qnemo_int4_awq_tp2")
    report = shardbook.diff(stored(folder), folder / "expected.safetensors", atol=1e-2)
    assert report.compared > 10 and not report.changed


def test_damage_is_a_finding_and_not_a_difference(tmp_path, capsys):
    a, b = write(tmp_path / "a", weights()), write(tmp_path / "b", weights())
    flip(*find(b, weights()["first.bias"]))
    status, out, err = command(capsys, "diff", a, b)
    assert (status, out) == (1, "") and "is corrupt" in err
    assert command(capsys, "diff", a, a, "--atol", -1)[0] == command(capsys, "diff", a, tmp_path / "absent")[0] == 2


def test_ranks_report_what_one_would(tmp_path):
    alone = compare(tmp_path, weights(1), weights(2) | {"first.weight": weights(1)["first.weight"]})
    reports = shardbook.launch(lambda: shardbook.diff(tmp_path / "a", tmp_path / "b", team=Team.current()), 2)
    assert reports == [alone] * 2 and len(alone.changed) == 2
