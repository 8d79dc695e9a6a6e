import copy
import io
import json
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardbook
from shardbook import CheckpointError, ProgressiveLayerDrop
from shardbook.training import GPT, GPTConfig, Trainer, make_droppable

CONFIG = GPTConfig(vocab_size=16, hidden_size=16, ffn_hidden_size=16, num_layers=4, sequence_length=8)

# Computed by DeepSpeed 0.15.4's class, at steps 0, 1, 100, 1000 and 10000.
DEEPSPEED_THETAS = {
    (0.5, 0.001): [1.0, 0.9995002499, 0.9524187090, 0.6839397206, 0.5000227000],
    (0.5, 0.01): [1.0, 0.9950249169, 0.6839397206, 0.5000227000, 0.5000000000],
    (0.3, 0.001): [1.0, 0.9993003499, 0.9333861926, 0.5575156088, 0.3000317800],
    (0.3, 0.01): [1.0, 0.9930348836, 0.5575156088, 0.3000317800, 0.3000000000],
}


class TwoBranches(nn.Module):
    """Adds 1, then doubles, through two residual branches."""

    def __init__(self):
        super().__init__()
        self.one, self.same = nn.Threshold(math.inf, 1.0), nn.Identity()
        self.calls = 0

    def forward(self, hidden):
        self.calls += 1
        hidden = hidden + self.one(hidden)
        return hidden + self.same(hidden)


def at_its_floor(theta=0.5):
    schedule = ProgressiveLayerDrop(theta, gamma=100)
    schedule.update_state(1)
    return schedule


def move_to_a_step_that_keeps(schedule, pattern):
    for step in range(1, 1000):
        schedule.update_state(step)
        if [schedule.keeps(layer, len(pattern)) for layer in range(len(pattern))] == pattern:
            return
    raise AssertionError(f"no step keeps {pattern}")


@pytest.mark.parametrize(("settings", "thetas"), DEEPSPEED_THETAS.items())
def test_theta_is_deepspeeds(settings, thetas):
    schedule = ProgressiveLayerDrop(*settings)
    for step, theta in zip([0, 1, 100, 1000, 10000], thetas, strict=True):
        schedule.update_state(step)
        assert schedule.get_theta() == pytest.approx(theta, abs=5e-11)
        assert schedule.get_state() == {"progressive_layer_drop": True, "pld_theta": schedule.get_theta()}


def test_blocks_run_as_often_as_the_formula_says_and_keep_their_expected_output():
    schedule, blocks, steps = at_its_floor(), [TwoBranches() for _ in range(4)], 4000
    make_droppable(blocks, schedule)
    outputs = []
    for step in range(1, steps + 1):
        schedule.update_state(step)
        outputs.append([block(torch.zeros(())).item() for block in blocks])
    outputs = torch.tensor(outputs)
    assert blocks[0].calls == steps
    assert [block.calls / steps for block in blocks] == pytest.approx([1, 0.875, 0.75, 0.625], abs=0.025)
    assert outputs.mean(0).tolist() == pytest.approx([2, 2, 2, 2], abs=0.08)
    assert (outputs[:, 1:].T.corrcoef() - torch.eye(3)).abs().max() < 0.06


def test_micro_batches_and_seeds_have_draws_of_their_own():
    def draws(seed, micro_batch):
        schedule = ProgressiveLayerDrop(0.0, 100, seed)
        schedule.update_state(5, micro_batch)
        return tuple(schedule.keeps(layer, 64) for layer in range(64))

    assert len({draws(0, 0), draws(0, 0), draws(0, 1), draws(1, 0)}) == 3


@pytest.mark.parametrize(("branches", "expected"), [(("one", "same"), 4 / 3 + 4 / 3 * 4 / 3), ((), 2 * 4 / 3)])
def test_a_kept_block_is_divided_by_its_own_probability(branches, expected):
    schedule, block = at_its_floor(), TwoBranches()
    make_droppable([block], schedule, branches, first_layer=2, num_layers=4)  # kept with probability 3/4
    move_to_a_step_that_keeps(schedule, [True, True, True, True])
    assert block(torch.zeros(())).item() == pytest.approx(expected)
    move_to_a_step_that_keeps(schedule, [True, True, False, True])
    assert block(torch.zeros(())).item() == 0
    assert block.eval()(torch.zeros(())).item() == 2


def test_a_dropped_block_costs_no_arithmetic_and_evaluation_runs_them_all():
    tokens, schedule = torch.arange(8)[None], at_its_floor()
    model, plain = GPT(CONFIG), GPT(CONFIG)
    model.drop_layers(schedule)
    move_to_a_step_that_keeps(schedule, [True, False, True, False])

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(tokens).sum().backward()
        return counter.get_total_flops()

    assert flops(model) == flops(GPT(GPTConfig(**{**vars(CONFIG), "num_layers": 2}))) < flops(plain)
    assert [block.mlp.linear_fc2.weight.grad is not None for block in model.decoder.layers] == [1, 0, 1, 0]
    assert torch.equal(model.eval()(tokens), plain(tokens))
    assert list(model.state_dict()) == list(plain.state_dict())


def test_pytorchs_own_encoder_with_recomputation_copying_and_pickling():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, norm_first=True)
    encoder, schedule = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), at_its_floor()
    first, second = copy.deepcopy(encoder).layers
    make_droppable(encoder.layers, schedule, branches=("self_attn", "linear2"))
    inputs = torch.randn(3, 1, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)

    move_to_a_step_that_keeps(schedule, [True, False])
    torch.testing.assert_close(encoder(inputs), first(inputs))

    move_to_a_step_that_keeps(schedule, [True, True])
    for weight in (*second.self_attn.out_proj.parameters(), *second.linear2.parameters()):
        weight.data /= 0.75
    expected = second(first(inputs))
    found = checkpoint(encoder, inputs, use_reentrant=False)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))

    file = io.BytesIO()
    torch.save(encoder, file)
    copies = [copy.deepcopy(encoder), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    encoder.layers[1].linear2.weight.data.zero_()
    for duplicate in copies:
        torch.testing.assert_close(duplicate(inputs), expected)


def test_all_kinds_of_parallelism_drop_the_same_blocks_as_one_process():
    def run(tp=1, pp=1):
        return Trainer(CONFIG, tp=tp, pp=pp, layer_drop=ProgressiveLayerDrop(theta=0.0, gamma=100)).train(6)

    schedule, second_stage = ProgressiveLayerDrop(theta=0.0, gamma=100), []
    for step in range(6):
        schedule.update_state(step)
        second_stage.append(schedule.keeps(2, 4) + schedule.keeps(3, 4))
    assert set(second_stage) == {0, 1, 2}  # some step drops a whole pipeline stage
    assert shardbook.launch(run, 8, 2, 2, timeout=300)[0] == pytest.approx(run(), abs=1e-5)
    assert run() != pytest.approx(Trainer(CONFIG).train(6), abs=1e-5)


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="in PyTorch 2.6, FSDP2 needs a GPU")
def test_fsdp2_and_ddp_drop_the_same_blocks_as_one_process():
    def run(wrapper=None):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, schedule = GPT(CONFIG).to(shardbook.device()), ProgressiveLayerDrop(theta=0.0, gamma=100)
        model.drop_layers(schedule)
        if wrapper == "fsdp2":
            mesh = init_device_mesh(shardbook.device().type, (2,))
            for module in (*model.decoder.layers, model):
                fully_shard(module, mesh=mesh)
        elif wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
        for step in range(5):
            schedule.update_state(step)
            optimizer.zero_grad()
            loss = model(torch.arange(8, device=shardbook.device())[None]).logsumexp(-1).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    alone, fsdp2, ddp = shardbook.launch(lambda: (run(), run("fsdp2"), run("ddp")), 2, timeout=300)[0]
    assert fsdp2 == pytest.approx(alone, abs=1e-5)
    assert ddp == pytest.approx(alone, abs=1e-5)


def test_a_restored_schedule_drops_from_its_first_step():
    schedule, restored = ProgressiveLayerDrop(0.3, 0.01, seed=7), ProgressiveLayerDrop()
    schedule.update_state(1000)
    restored.load_state_dict(json.loads(json.dumps(schedule.state_dict())))
    assert restored.get_theta() == pytest.approx(0.3000317800)
    assert [restored.keeps(i, 64) for i in range(64)] == [schedule.keeps(i, 64) for i in range(64)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_configuration_file(tmp_path, encoding):
    text = '{"train_batch_size": 8,\r\n"progressive_layer_drop": {"enabled": true, "theta": 0.3, "gamma": 1e-2}}\r\n'
    (tmp_path / "ds.json").write_bytes(text.encode(encoding))
    schedule = ProgressiveLayerDrop.from_config(tmp_path / "ds.json")
    assert (schedule.theta, schedule.gamma) == (0.3, 0.01)


@pytest.mark.parametrize("block", [None, {"theta": 0.5}, {"enabled": False, "theta": 0.5}, {"enabled": True}])
def test_deepspeeds_defaults_drop_nothing(block):
    schedule = ProgressiveLayerDrop.from_config({"progressive_layer_drop": block} if block else {})
    schedule.update_state(10**6)
    assert schedule.keep_probability(11, 12) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"enabled": true, "theta": 0.5}', "belong inside the block"),
        ('{"progressive_layer_drop": true}', "takes the keys"),
        ('{"progressive_layer_drop": {"enabled": true, "thetta": 0.5}}', "thetta"),
        ('{"progressive_layer_drop": {"enabled": "false"}}', "without quotes"),
        ('{"progressive_layer_drop": {"enabled": true, "theta": 50}}', "theta must be a number from 0 to 1"),
        ('{"progressive_layer_drop": {"enabled": true, "theta": "0.5"}}', "theta must be a number"),
        ('{"progressive_layer_drop": {"enabled": true, "gamma": NaN}}', "gamma must be a number"),
        ('{"progressive_layer_drop": {"enabled": true, "gamma": Infinity}}', "gamma must be a number"),
        ('{"progressive_layer_drop": {', "line 1"),
        ("[]", "holds a list"),
        pytest.param("[" * 100_000, "not a JSON object", id="deep"),
    ],
)
def test_bad_configurations_are_refused(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        ProgressiveLayerDrop.from_config(tmp_path / "ds.json")


def test_unsuitable_stacks_are_refused():
    schedule, block = ProgressiveLayerDrop(), TwoBranches()
    with pytest.raises(CheckpointError, match="post-LN"):
        make_droppable([nn.TransformerEncoderLayer(8, 2, 8)], schedule)
    with pytest.raises(CheckpointError, match="no branch 'mlp'"):
        make_droppable([block], schedule, branches=["mlp"])
    with pytest.raises(CheckpointError, match="exceed num_layers=1"):
        make_droppable([block], schedule, first_layer=1)
    with pytest.raises(CheckpointError, match="more than once"):
        make_droppable([block, block], schedule)
    make_droppable([block], schedule)
    with pytest.raises(CheckpointError, match="droppable already"):
        make_droppable([block], schedule)
    make_droppable([returns_a_tuple := nn.GRU(2, 2)], schedule)
    with pytest.raises(CheckpointError, match="returns a tuple"):
        returns_a_tuple(torch.zeros(1, 2))
