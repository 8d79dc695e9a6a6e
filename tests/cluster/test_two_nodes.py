"""Under torchrun on two nodes, each tool gives what it gives in one process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import case, same_bits
from shardbook.cli.main import main

JOB = Path(__file__).with_name("job.py")
GPT = case("megatron", "mcore012_torch_dist_gpt_tp2_dp2_model_space")
FIRST, SECOND = case("deepspeed", "zero1_ws2_fp32"), case("deepspeed", "zero3_ws3_bf16_subgroups")
WHOLE = torch.arange(48.0).view(6, 8)


def on_two_nodes(nodes, *arguments, fails=False):
    (status, output, errors), (other_status, other_output, _) = nodes.torchrun("-m", "shardbook", *arguments)
    assert (bool(status), bool(other_status)) == (fails, fails), errors
    assert other_output == ""
    return output, errors


def alone(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(list(map(str, arguments)))
    return capsys.readouterr().out


def assert_same_and_written_by_both(together, single):
    assert {file.name[:4] for file in together.glob("*.distcp")} == {"__0_", "__1_"}
    ours, theirs = shardbook.open(together).tensors, shardbook.open(single).tensors
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not same_bits(ours[name].read(), theirs[name].read())] == []
    assert shardbook.verify(together).ok


def test_convert(nodes, tmp_path):
    on_two_nodes(nodes, "convert", FIRST / "checkpoint", nodes.shared / "converted", "--to", "torch_dist")
    shardbook.convert(FIRST / "checkpoint", tmp_path / "single", to="torch_dist")
    assert_same_and_written_by_both(nodes.shared / "converted", tmp_path / "single")
    converted = shardbook.open(nodes.shared / "converted").tensors
    assert all(
        same_bits(converted[name].read(), each) for name, each in load_file(FIRST / "expected.safetensors").items()
    )


def test_average(nodes, tmp_path):
    sources = [FIRST / "checkpoint", SECOND / "checkpoint"]
    on_two_nodes(nodes, "average", *sources, "-o", nodes.shared / "mean", "--no-optimizer")
    shardbook.average(sources, tmp_path / "single", no_optimizer=True)
    assert_same_and_written_by_both(nodes.shared / "mean", tmp_path / "single")


def test_verify_finds_damage_whichever_node_reads_it(nodes, capsys):
    damaged = shutil.copytree(GPT / "checkpoint", nodes.shared / "damaged")
    files = [file for file in damaged.glob("*.distcp") if file.stat().st_size > 10_000]
    moments = load_file(GPT / "expected.safetensors").values()
    for file in files:
        data = bytearray(file.read_bytes())
        data[max(data.find(each.flatten()[:4].view(torch.uint8).numpy().tobytes()) for each in moments)] ^= 1
        file.write_bytes(data)
    report = json.loads(on_two_nodes(nodes, "verify", damaged, "--json", fails=True)[0])
    assert report == json.loads(alone(capsys, "verify", damaged, "--json"))
    assert len(report["errors"]) > 1


def test_diff(nodes, capsys):
    arguments = ("diff", FIRST / "checkpoint", SECOND / "checkpoint", "--json")
    report = json.loads(on_two_nodes(nodes, *arguments, fails=True)[0])
    assert report == json.loads(alone(capsys, *arguments))
    assert not report["equal"]


def test_a_collective_save_and_a_resharded_load(nodes):
    for rank, (status, output, errors) in enumerate(nodes.torchrun(JOB, nodes.shared)):
        assert status == 0, errors
        assert json.loads(output) == WHOLE.chunk(2, dim=1)[rank].tolist()
    assert torch.equal(shardbook.open(nodes.shared / "ours").tensors["w"].read(), WHOLE)


def test_without_a_shared_folder_we_refuse_and_pytorch_s_shards_can_be_joined(nodes, tmp_path):
    for status, output, errors in nodes.torchrun(JOB, nodes.local):
        assert status == 0, errors
        assert "node1 cannot see it" in output
    assert [[path.name for path in disk.iterdir()] for disk in nodes.disks] == [["pytorch"]] * 2

    report = shardbook.join([disk / "pytorch" for disk in nodes.disks], tmp_path / "whole")
    assert list(report.lacks.values()) == [["__1_0.distcp"], [".metadata", "__0_0.distcp"]]
    assert torch.equal(shardbook.open(tmp_path / "whole").tensors["w"].read(), WHOLE)


def test_without_a_shared_folder_convert_names_the_host_and_the_remedy(nodes):
    _, errors = on_two_nodes(
        nodes, "convert", FIRST / "checkpoint", nodes.local / "c", "--to", "torch_dist", fails=True
    )
    assert "node1 cannot see it" in errors and "NRL_MEGATRON_CHECKPOINT_DIR" in errors
    assert not any(list(disk.glob("*c.*")) or (disk / "c").exists() for disk in nodes.disks)


def test_without_a_shared_folder_verify_names_the_rank_that_lacks_the_input(nodes):
    shutil.copytree(FIRST / "checkpoint", nodes.disks[0] / "input")
    try:
        _, errors = on_two_nodes(nodes, "verify", nodes.local / "input", fails=True)
    finally:
        shutil.rmtree(nodes.disks[0] / "input")
    assert f"On rank 1: {nodes.local}/input does not exist" in errors
