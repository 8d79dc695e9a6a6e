"""The real GPTModel loads what the small GPT saves, on another layout, and computes the same function."""

import pytest
import torch

import shardbook
from real_megatron import megatron
from shardbook.training import GPTConfig, Trainer


@pytest.mark.parametrize(("tied", "tp", "pp"), [(False, 1, 1), (False, 4, 1), (True, 2, 2)])
def test_gptmodel_loads_a_run_and_gives_its_logits(tmp_path, tied, tp, pp):
    config = GPTConfig(vocab_size=21, hidden_size=32, ffn_hidden_size=24, rotary_base=500, tie_embeddings=tied)

    def train():
        trainer = Trainer(config, tp=2, pp=2, lr=3e-2)
        trainer.train(8)  # so that the norms are no longer all ones
        trainer.save(tmp_path / "run")

    shardbook.launch(train, 4)
    ours = Trainer(config, seed=99)
    ours.load(tmp_path / "run")
    tokens, _ = ours.data.batch(0, 2)
    theirs = megatron().logits(tmp_path / "run", config.to_hf(), tokens, tp=tp, pp=pp)
    assert theirs.std() > 0.1
    torch.testing.assert_close(theirs, ours.model(tokens), rtol=0, atol=1e-5)


def resume_in_megatron(path, hf, lr):
    import jobs

    return jobs.resume_optimizer(path, hf, 1, lr)


def test_distributed_optimizer_resumes_a_run_with_its_moments(tmp_path):
    config = GPTConfig(hidden_size=32, ffn_hidden_size=24)
    trainer = Trainer(config, dtype=torch.bfloat16)
    trainer.train(3)
    trainer.save(tmp_path / "run")
    sizes = {name: weight.numel() for name, weight in trainer.model.named_parameters()}
    ours = {
        kind: dict(zip(sizes, flat.split(list(sizes.values())), strict=True))
        for kind, flat in trainer.optimizer.state.items()
    }

    compared = 0
    for steps, held in megatron().run(resume_in_megatron, 2, str(tmp_path / "run"), config.to_hf(), 3e-3):
        assert steps == {3}
        for name, ((start, stop), state) in held.items():
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
            for kind in ours:
                assert torch.equal(state[kind], ours[kind][name][start:stop]), f"{kind} of {name}"
            compared += stop - start
    assert compared == sum(sizes.values())
