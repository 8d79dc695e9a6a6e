"""The judge itself: Megatron-LM's trainer on CPU ranks."""

import shlex

import pytest

from real_megatron import PeerError, train

FLAGS = shlex.split("""
    --num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8 --vocab-size 64
    --micro-batch-size 1 --global-batch-size 2 --lr 1e-2 --train-iters 4 --bf16 --use-distributed-optimizer
""")


def test_a_resume_is_exact(tmp_path):
    whole = train([*FLAGS, "--save", tmp_path, "--save-interval", 2], ranks=2)
    resumed = train([*FLAGS, "--load", tmp_path, "--ckpt-step", 2], ranks=2)
    assert (whole.start, resumed.start) == (0, 2)
    assert resumed.losses == {step: whole.losses[step] for step in (3, 4)}
    assert "successfully loaded checkpoint" in resumed.log


def test_a_load_that_finds_nothing_is_an_error(tmp_path):
    with pytest.raises(PeerError, match="sys.exit"):
        train([*FLAGS, "--load", tmp_path])
