"""The GPT computes the same steps on every layout, and a run resumes on any of them."""

import math
import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

import shardbook
from shardbook import CheckpointError
from shardbook.training import GPTConfig, ProgressiveLayerDrop, ToyLanguage, Trainer

# 23 tokens need a different padding at each TP.
CONFIG = GPTConfig(vocab_size=23, hidden_size=16, ffn_hidden_size=20, num_layers=4, sequence_length=8)


def snapshot(trainer):
    """Copy out a rank's weights and flat Adam state, with no help from the sharding code under test."""
    layout = trainer.layout
    return {
        "place": (layout.pp.rank, layout.tp.rank, layout.dp.rank),
        "first_layer": trainer.model.decoder.numbers.start,
        "weights": {name: weight.detach().cpu().clone() for name, weight in trainer.model.named_parameters()},
        "adam": {kind: flat.cpu().clone() for kind, flat in trainer.optimizer.state.items()},
    }


def assemble(snapshots):
    """Join the snapshots of all ranks into whole tensors, named (kind, global name)."""
    model_parts = defaultdict(list)
    for one in sorted(snapshots, key=lambda one: one["place"]):
        model_parts[one["place"][:2]].append(one)
    pieces = defaultdict(list)
    for replicas in model_parts.values():
        weights, first = replicas[0]["weights"], replicas[0]["first_layer"]
        flat = {kind: torch.cat([one["adam"][kind] for one in replicas]) for kind in replicas[0]["adam"]}
        at = 0
        for local_name, weight in weights.items():
            assert all(torch.equal(one["weights"][local_name], weight) for one in replicas)
            name = re.sub(r"(?<=layers\.)\d+", lambda number, first=first: str(int(number[0]) + first), local_name)
            pieces["weight", name].append(weight)
            for kind in flat:
                pieces[kind, name].append(flat[kind][at : at + weight.numel()].view(weight.shape))
            at += weight.numel()
    return {(kind, name): join_tensor_parallel(name, parts) for (kind, name), parts in pieces.items()}


def join_tensor_parallel(name, parts):
    if "norm" in name:
        assert all(torch.equal(part, parts[0]) for part in parts)
        return parts[0]
    if "fc1" in name:
        return torch.cat([part.chunk(2)[half] for half in (0, 1) for part in parts])
    whole = torch.cat(parts, dim=1 if "proj" in name or "fc2" in name else 0)
    return whole if "decoder" in name else whole[: CONFIG.vocab_size]


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def run_on_eight_ranks(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "step3"

    def run():
        trainer = Trainer(CONFIG, tp=2, pp=2)
        before = trainer.train(3)
        trainer.save(path)
        return snapshot(trainer), before + trainer.train(3)

    snapshots, losses = zip(*shardbook.launch(run, 8), strict=True)
    assert all(one == losses[0] for one in losses)
    return path, assemble(snapshots), losses[0]


def test_eight_ranks_take_the_same_steps_as_one(run_on_eight_ranks):
    assert run_on_eight_ranks[2] == pytest.approx(Trainer(CONFIG).train(6), abs=1e-5)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 3), (4, 1, 1)])
def test_resume_on_another_layout(run_on_eight_ranks, tp, pp, dp):
    path, saved, losses = run_on_eight_ranks

    def resume():
        trainer = Trainer(CONFIG, tp=tp, pp=pp, lr=1.0, seed=99)
        trainer.load(path)
        return snapshot(trainer), trainer.train(3)

    snapshots, resumed = zip(*shardbook.launch(resume, tp * pp * dp), strict=True)
    assert {kind for kind, _ in saved} == {"weight", "param", "exp_avg", "exp_avg_sq"}
    assert all(tensor.any() for tensor in saved.values())
    assert_same_bits(assemble(snapshots), saved)
    assert resumed[0] == pytest.approx(losses[3:], abs=1e-5)


def test_same_layout_continues_bit_for_bit_with_dropout_and_dropped_layers(tmp_path):
    config = replace(CONFIG, dropout=0.2)

    def run():
        trainer = Trainer(config, tp=2, pp=2, layer_drop=ProgressiveLayerDrop(theta=0.1, gamma=1.0, seed=3))
        trainer.train(2)
        trainer.save(tmp_path / "run")
        uninterrupted = trainer.train(3), snapshot(trainer)
        resumed = Trainer(config, tp=2, pp=2, seed=99)
        resumed.load(tmp_path / "run")
        return uninterrupted, (resumed.train(3), snapshot(resumed))

    for uninterrupted, resumed in shardbook.launch(run, 8):
        assert_same_bits(resumed, uninterrupted)


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_bfloat16_run_keeps_its_float32_master_weights(tmp_path, backend):
    trainer = Trainer(CONFIG, dtype=torch.bfloat16)
    trainer.train(2)
    trainer.save(tmp_path / "run", sharded_strategy=(backend, 1))
    losses = trainer.train(2)
    resumed = Trainer(CONFIG, dtype=torch.bfloat16, seed=99)
    resumed.load(tmp_path / "run")
    assert resumed.train(2) == losses
    assert_same_bits(snapshot(resumed), snapshot(trainer))
    master = resumed.optimizer.state["param"]
    assert not torch.equal(master, master.bfloat16().float())


def test_tied_embeddings_across_pipeline_stages(tmp_path):
    config = replace(CONFIG, tie_embeddings=True)
    expected = Trainer(config).train(6)

    def run():
        trainer = Trainer(config, pp=4)
        losses = trainer.train(2)
        trainer.save(tmp_path / "pp4")
        trainer = Trainer(config, tp=2, pp=2, seed=99)
        trainer.load(tmp_path / "pp4")
        losses += trainer.train(2)
        trainer.save(tmp_path / "pp2")
        return losses

    losses = shardbook.launch(run, 4)[0]
    alone = Trainer(config, seed=99)
    alone.load(tmp_path / "pp2")
    assert losses + alone.train(2) == pytest.approx(expected, abs=1e-5)
    assert not [key for key in shardbook.open(tmp_path / "pp2").tensors if "output_layer" in key]


def test_load_weights_starts_the_optimizer_from_them(run_on_eight_ranks):
    path, saved, _ = run_on_eight_ranks
    trainer = Trainer(CONFIG, seed=99)
    trainer.load_weights(path)
    for (kind, name), tensor in assemble([snapshot(trainer)]).items():
        assert torch.equal(tensor, saved["weight", name] * (kind in ("weight", "param")))
    assert trainer.step == 0


@pytest.mark.parametrize("change", [{"vocab_size": 24}, {"rotary_base": 500}, {"tie_embeddings": True}])
def test_another_architecture_is_refused_though_its_shapes_would_load(run_on_eight_ranks, change):
    with pytest.raises(CheckpointError, match=f"holds a model with {next(iter(change))}="):
        Trainer(replace(CONFIG, **change)).load(run_on_eight_ranks[0])


def test_resuming_from_weights_alone_is_refused(tmp_path):
    trainer = Trainer(CONFIG)
    shardbook.dist_checkpointing.save(trainer.model.sharded_state_dict(), tmp_path / "weights")
    with pytest.raises(CheckpointError, match="load_weights"):
        trainer.load(tmp_path / "weights")


def test_impossible_layouts_are_refused():
    with pytest.raises(CheckpointError, match="TP2 x PP1 does not fit a world of 1"):
        Trainer(CONFIG, tp=2)
    with pytest.raises(CheckpointError, match="DP2 cannot share 3 samples"):
        shardbook.launch(lambda: Trainer(CONFIG, batch_size=3).train(1), 2)


def test_samples_depend_only_on_their_number():
    data = ToyLanguage()
    tokens, targets = data.batch(0, 6)
    assert torch.equal(tokens[4:], data.batch(4, 2)[0])
    assert torch.equal(tokens[:, 1:], targets[:, :-1])
    assert not torch.equal(tokens, data.batch(0, 6, validation=True)[0])


def test_the_language_can_be_learnt():
    trainer = Trainer(GPTConfig(vocab_size=16, hidden_size=32, num_layers=1, sequence_length=16), lr=1e-2)
    assert trainer.evaluate() == pytest.approx(math.log(16), abs=0.1)
    trainer.train(60)
    assert trainer.evaluate() < 0.8 * math.log(16)
