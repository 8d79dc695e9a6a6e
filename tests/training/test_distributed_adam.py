import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardbook
from corpus import cases
from shardbook import CheckpointError, dist_checkpointing
from shardbook.training import GPT, DistributedAdam, GPTConfig, ParallelLayout


def test_three_ranks_step_as_pytorchs_adamw_does():
    def run():
        torch.manual_seed(0)
        layout = ParallelLayout.create()
        ours = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)).to(shardbook.device())
        ours[1].bias.requires_grad_(False)  # leaves 25 elements, which 3 ranks do not divide
        theirs = copy.deepcopy(ours)
        settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
        adam = DistributedAdam(ours, layout, **settings)
        groups = [{"params": [theirs[0].weight, theirs[1].weight]}, {"params": [theirs[0].bias], "weight_decay": 0}]
        adamw = torch.optim.AdamW(groups, **settings)
        for batch in torch.randn(5, 6, 3).to(shardbook.device()):
            for model, optimizer, inputs in [(ours, adam, layout.dp.part(batch)), (theirs, adamw, batch)]:
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
        return ours.cpu().state_dict(), theirs.cpu().state_dict(), len(adam.state["exp_avg"])

    for ours, theirs, state_size in shardbook.launch(run, 3):
        torch.testing.assert_close(ours, theirs)
        assert state_size == 9


@pytest.mark.parametrize(
    "path", cases("megatron", "*model_space") + cases("megatron", "*fully_reshardable"), ids=lambda path: path.name
)
def test_resumes_from_megatrons_distributed_optimizer(path):
    master_name = "fp32_param" if "model_space" in path.name else "param"
    config = GPTConfig.from_megatron_args(shardbook.open(path / "checkpoint").common["args"])
    names = [(name, weight.numel()) for name, weight in GPT(config).named_parameters()]

    def run():
        layout = ParallelLayout.create()
        model = GPT(config, layout).to(shardbook.device(), torch.bfloat16)
        adam = DistributedAdam(model, layout)
        request = {"optimizer": adam.sharded_state_dict(model.sharded_state_dict(), master_name)}
        loaded = dist_checkpointing.load(request, path / "checkpoint")["optimizer"]
        adam.load_state_dict(loaded, steps=5 if "mcore008" in path.name else None)  # 0.8 stored none
        return {kind: flat.cpu() for kind, flat in adam.state.items()}, adam.steps, adam.lr

    states, steps, rates = zip(*shardbook.launch(run, 3), strict=True)
    assert (steps, rates) == ((5, 5, 5), (0.0003, 0.0003, 0.0003))
    expected = load_file(path / "expected.safetensors")
    for kind, stored_kind in [("param", master_name), ("exp_avg", "exp_avg"), ("exp_avg_sq", "exp_avg_sq")]:
        flat = torch.cat([state[kind] for state in states])
        for name, size in names:
            words = name.split(".")
            layer = int(words.pop(2)) if words[1] == "layers" else ...
            assert torch.equal(
                flat[:size], expected[f"optimizer.state.{stored_kind}.{'.'.join(words)}"][layer].flatten()
            )
            flat = flat[size:]


def test_a_missing_step_count_is_not_taken_for_zero():
    adam = DistributedAdam(nn.Linear(1, 1))
    with pytest.raises(CheckpointError, match="steps="):
        adam.load_state_dict({"optimizer": {"param_groups": [{"lr": 0.1}]}})
