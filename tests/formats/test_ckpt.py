from dataclasses import replace

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import shardbook
from corpus import case
from rank_layouts import assert_same, gpt, nemo_config, nemo_ranks, read_all
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.formats import registry
from shardbook.models.optimizer import without_optimizer

LAST = case("nemo", "ckpt_last") / "checkpoint.ckpt"


def load(path):
    return torch.load(path, weights_only=False)


def lightning_file(path, state_dict, **more):
    path.parent.mkdir(exist_ok=True)
    torch.save({"state_dict": state_dict, "global_step": 3, "pytorch-lightning_version": "2.4.0", **more}, path)
    return path


def test_a_real_file_gives_config_step_and_named_moments():
    checkpoint, real = shardbook.open(LAST), load(LAST)
    assert checkpoint.config == OmegaConf.to_container(real["hyper_parameters"].cfg) and checkpoint.step == 6
    parameters = ["embed.weight", "conv.weight", "conv.bias", "norm.weight", "norm.bias", "head.weight", "head.bias"]
    expected = {
        f"optimizer.state.{kind}.{name}": real["optimizer_states"][0]["state"][number][kind]
        for number, name in enumerate(parameters)
        for kind in ("exp_avg", "exp_avg_sq")
    }
    assert_same(read_all(checkpoint), real["state_dict"] | expected)


@pytest.mark.parametrize("through", ["ckpt", "torch_dist"])
def test_a_copy_loads_as_the_original_does(tmp_path, through):
    registry.write(shardbook.open(LAST), tmp_path / "between", through)
    registry.write(replace(shardbook.open(tmp_path / "between"), notes={"a": [1]}), tmp_path / "copy", "ckpt")
    copy, real = load(tmp_path / "copy"), load(LAST)
    assert shardbook.open(tmp_path / "copy").notes == {"a": [1]} and copy.pop("shardbook_notes")
    assert copy["state_dict"]._metadata["norm"] == {"version": 2}
    assert_same(copy.pop("state_dict"), real.pop("state_dict"))
    assert_same(copy["optimizer_states"][0].pop("state"), real["optimizer_states"][0].pop("state"))
    assert copy == real


def trained(tmp_path, groups, frozen=True):
    """A model with a tie, a frozen layer, buffers and many equal shapes, and each moment's true owner."""
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[4].weight = model[0].weight
    model[1].requires_grad_(not frozen)
    optimizer = torch.optim.SGD(groups(model), lr=0.1, momentum=0.9)
    model(torch.randn(5, 3)).pow(3).sum().backward()
    optimizer.step()
    path = lightning_file(tmp_path / "x.ckpt", model.state_dict(), optimizer_states=[optimizer.state_dict()])
    truth = {
        name: optimizer.state[p]["momentum_buffer"] for name, p in model.named_parameters() if p in optimizer.state
    }
    found = read_all(shardbook.open(path))
    return path, truth, {name.split(".", 3)[3]: found[name] for name in found if name.startswith("optimizer.")}


@pytest.mark.parametrize(
    ("groups", "frozen"),
    [
        (lambda model: model.parameters(), True),
        (lambda model: [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)], False),
        (lambda model: list(model.named_parameters())[::-1], True),
    ],
    ids=["in-order", "decay-groups", "named"],
)
def test_moments_find_their_weights(tmp_path, groups, frozen):
    _, truth, found = trained(tmp_path, groups, frozen)
    assert_same(found, truth)


def test_ambiguous_moments_are_numbered_and_still_written_back(tmp_path):
    path, truth, found = trained(tmp_path, lambda model: [model[2].weight])
    assert_same(found, {"#0.0": truth["2.weight"]})
    assert "cannot be told" in shardbook.open(path).details["optimizer"]
    registry.write(shardbook.open(path), tmp_path / "copy", "ckpt")
    assert_same(load(tmp_path / "copy")["optimizer_states"][0]["state"], load(path)["optimizer_states"][0]["state"])


def test_an_ema_companion_keeps_its_wrapper_and_reads_no_large_tensor(tmp_path):
    weight = torch.rand(200, 200)
    inner = {"state": {0: {"exp_avg": weight + 1}}, "param_groups": [{"params": [0]}]}
    path = lightning_file(
        tmp_path / "x-EMA.ckpt", {"w": weight}, optimizer_states=[{"opt": inner, "ema": (weight + 2,)}]
    )
    (tmp_path / "x-unfinished").touch()
    checkpoint = shardbook.open(path)
    assert list(checkpoint.tensors) == ["w", "optimizer.state.exp_avg.w"] and "did not finish" in checkpoint.problems[0]
    assert not checkpoint.common["optimizer_states"][0]["ema"][0].record.touched
    registry.write(checkpoint, tmp_path / "copy", "ckpt")
    torch.testing.assert_close(load(tmp_path / "copy")["optimizer_states"], load(path)["optimizer_states"])


def test_optimizer_state_that_lightning_could_not_use_is_refused(tmp_path):
    checkpoint = shardbook.open(LAST)
    lost = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.endswith("exp_avg.head.bias")}
    for broken in (replace(checkpoint, tensors=lost), replace(checkpoint, common={})):
        with pytest.raises(CheckpointError, match="--no-optimizer"):
            registry.write(broken, tmp_path / "x", "ckpt")
    registry.write(without_optimizer(checkpoint), tmp_path / "x", "ckpt")
    assert "optimizer_states" not in load(tmp_path / "x")


def test_zero_moments_become_an_optimizer_state_dict(tmp_path):
    source = case("deepspeed", "zero2_ws3_fp32_round_robin")
    checkpoint = shardbook.open(source / "checkpoint")
    registry.write(checkpoint, tmp_path / "x", "ckpt")
    (optimizer,) = load(tmp_path / "x")["optimizer_states"]
    names = [name for group in checkpoint.common["optimizer"]["param_groups"] for name in group["params"]]
    found = {
        f"{name}.{kind}": optimizer["state"][n][kind]
        for n, name in enumerate(names)
        for kind in ("exp_avg", "exp_avg_sq")
    }
    assert_same(found, read_all(shardbook.open(source / "expected_optimizer.safetensors")))


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (2, 2)])
def test_one_rank_file_opens_them_all(tmp_path, tp, pp):
    weights, config = gpt(), OmegaConf.create({"cfg": nemo_config(tp, pp) | {"depth": "${.num_layers}"}})
    for folder, state in nemo_ranks(weights, tp, pp).items():
        moments = {n: {"exp_avg": -weight, "step": torch.tensor(3.0)} for n, weight in enumerate(state.values())}
        optimizer = {"state": moments, "param_groups": [{"params": list(moments)}]}
        path = lightning_file(
            tmp_path / folder / "x.ckpt", state, hyper_parameters=config, optimizer_states=[optimizer]
        )
    checkpoint = shardbook.open(path)
    expected = {f"model.{name}": weights[name] for name in weights}
    assert_same(
        read_all(checkpoint), expected | {f"optimizer.state.exp_avg.{name}": -expected[name] for name in expected}
    )
    assert ("optimizer_states" in checkpoint.common) == (pp == 1)

    registry.write(checkpoint if pp == 1 else without_optimizer(checkpoint), tmp_path / "merged.ckpt", "ckpt")
    merged = torch.load(tmp_path / "merged.ckpt")
    assert_same(merged["state_dict"], expected)
    assert merged["hyper_parameters"] == {"cfg": nemo_config() | {"depth": 4}}
    path.unlink()
    with pytest.raises(DamagedCheckpointError, match=f"{folder}/x.ckpt is missing"):
        shardbook.open(next(tmp_path.glob("*/x.ckpt")))


def test_a_distributed_folder_gives_its_config(tmp_path):
    registry.write(replace(shardbook.open(LAST), config={}), tmp_path / "x", "torch_dist")
    assert (shardbook.open(tmp_path / "x").config["hidden_size"], shardbook.open(tmp_path / "x").step) == (8, 6)


def test_plain_torch_files(tmp_path):
    def opened(value):
        torch.save(value, tmp_path / "x.pt")
        return shardbook.open(tmp_path / "x.pt")

    state = nn.Linear(2, 3).state_dict()
    assert_same(read_all(opened(state)), state)
    nested = opened({"model": state, "step": 4, "options": {"lr": 0.1}})
    assert_same(read_all(nested, "model."), state)
    assert (nested.format, nested.step, nested.common) == ("torch", 4, {"step": 4, "options": {"lr": 0.1}})
    with pytest.raises(CheckpointError, match="whole pickled.*Linear.*state_dict"):
        opened(nn.Linear(2, 3))
    with pytest.raises(CheckpointError, match="holds no tensors"):
        opened({"lr": 0.1})
    with pytest.raises(CheckpointError, match="both named 'a.b'"):
        opened({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}})
