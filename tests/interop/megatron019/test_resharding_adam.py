"""Megatron-LM's trainer resumes Adam on other layouts, from state that it saved as nameless buckets."""

import functools
import shlex

import pytest
import torch

import shardbook
from error_page import quoted
from real_megatron import PeerError, train, trainer
from shardbook.models.bucket_map import with_named_state
from shardbook.models.ledger import Ledger

SAVED, LAST = 4, 7
RUN = f"""
    --num-layers 4 --hidden-size 24 --ffn-hidden-size 20 --num-attention-heads 4 --seq-length 8
    --max-position-embeddings 8 --vocab-size 48 --make-vocab-size-divisible-by 4 --micro-batch-size 2
    --global-batch-size 8 --lr 1e-2 --train-iters {LAST} --hidden-dropout 0 --attention-dropout 0
    --lr-decay-style constant --use-distributed-optimizer
"""
LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
UNTIED = "--untie-embeddings-and-output-weights"
MOE = f"{LLAMA} {UNTIED} --num-experts 4 --moe-token-dispatcher-type alltoall --moe-router-dtype fp32"
MLA = (
    "--multi-latent-attention --q-lora-rank 12 --kv-lora-rank 8 --qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 4"
)
MANY_BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 1500"
TP2, PP2, EP2 = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))
VIRTUAL = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
# Another layout rounds to bfloat16 in other places. Fresh moments miss by several times as much.
CLOSE, FAR = 2e-3, 6e-3


def run(flags, ranks=1, spec="local"):
    return train(shlex.split(f"{RUN} {flags} {'' if '--fp16' in flags else '--bf16'}"), ranks, spec)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains without a stop, and gives the run's folder and the losses that follow its save."""

    @functools.cache
    def once(flags, ranks, spec="local"):
        folder = tmp_path_factory.mktemp("run")
        losses = run(f"{flags} --save {folder} --save-interval {SAVED // 2}", ranks, spec).losses
        return folder, [losses[step] for step in range(SAVED + 1, LAST + 1)]

    return once


def saved(folder, step=SAVED):
    return folder / f"iter_{step:07}"


def tracked(folder):
    (folder / "latest_checkpointed_iteration.txt").write_text(str(SAVED))
    return folder


def converted(source, folder, ep=None):
    """A run folder that holds `source` with its optimizer state by name."""
    shardbook.convert(source, folder, to="megatron_lm", ep=ep)
    return folder


def distance(flags, folder, losses, ranks=1, spec="local"):
    """How far the losses after a resume are from `losses`."""
    resumed = run(f"{flags} --load {folder} --ckpt-step {SAVED}", ranks, spec)
    assert resumed.start == SAVED
    return max(abs(ours - theirs) for ours, theirs in zip(resumed.losses.values(), losses, strict=True))


def after_a_still_step(flags, folder, ranks):
    """The checkpoint that follows a resume and one step at a learning rate of 0."""
    still = f"--train-iters {SAVED + 1} --override-opt-param-scheduler --lr-decay-style linear --lr-decay-iters 1"
    run(f"{flags} {still} --load {folder} --save {folder / 'after'} --save-interval 9", ranks)
    return shardbook.open(folder / "after")


def test_from_tp2_dp2_to_other_layouts(trained, tmp_path):
    folder, losses = trained(f"{LLAMA} {TP2}", 4)
    with quoted("TP and PP mismatch after resume"):
        distance(LLAMA, folder, losses)
    named = converted(saved(folder), tmp_path)
    assert distance(f"{LLAMA} {TP2}", named, losses, 4) == 0
    assert distance(f"{LLAMA} {PP2}", named, losses, 2) < CLOSE  # the tied embedding is then on both ranks
    assert distance(f"{LLAMA} {VIRTUAL}", named, losses, 2) < CLOSE
    assert distance(LLAMA, named, losses) < CLOSE
    assert distance(f"{LLAMA} --no-load-optim", named, losses) > FAR


def test_padding_of_the_vocabulary_may_differ(trained, tmp_path):
    """Rows of padding are in the softmax, so their number changes the loss. TP1 has 52 rows here, and TP2 has 56."""
    model = f"{LLAMA} {UNTIED} --vocab-size 50"
    folder, _ = trained(model, 1)
    before, after = (
        shardbook.open(saved(folder)),
        after_a_still_step(f"{model} {TP2}", converted(saved(folder), tmp_path), 2),
    )
    for kind in ("param", "exp_avg_sq"):
        old, new = (
            with_named_state(each, Ledger()).tensors[f"optimizer.state.{kind}.embedding.word_embeddings.weight"].read()
            for each in (before, after)
        )
        assert (len(old), len(new)) == (52, 56) and not new[52:].any()
        # A step shrinks a second moment by at most 0.999.
        assert torch.equal(new[:52], old) if kind == "param" else (new[:52] >= 0.998 * old).all()


def test_from_ep2_to_ep1_and_back(trained, tmp_path):
    folder, losses = trained(f"{MOE} {EP2}", 2)
    same, one = converted(saved(folder), tmp_path / "same"), converted(saved(folder), tmp_path / "one", ep=1)
    assert distance(f"{MOE} {EP2}", same, losses, 2) == 0
    assert distance(MOE, one, losses) < CLOSE
    assert distance(f"{MOE} --no-load-optim", one, losses) > FAR
    assert distance(f"{MOE} {EP2}", converted(saved(one), tmp_path / "two", ep=2), losses, 2) == 0
    with pytest.raises(PeerError, match="KeyError: 'optimizer'"):
        distance(MOE, same, losses)
    with quoted("Expected 2 entries in state dict"):
        distance(f"{MOE} {EP2}", one, losses, 2)


def test_padded_buckets_load_well_although_megatron_saves_them_wrongly(trained, tmp_path):
    model = f"{LLAMA} {UNTIED} {MANY_BUCKETS}"
    folder, losses = trained(model, 2)
    assert distance(model, converted(saved(folder), tmp_path), losses, 2) == 0
    assert "param range exceeds unpadded buffer" in trainer("local").log

    own, same_losses = trained(f"{model} --dist-ckpt-optim-fully-reshardable", 2)
    assert same_losses == losses
    assert distance(model, own, losses, 2) > FAR
    assert "master weights do not round" in shardbook.verify(saved(own)).errors[0]
    assert shardbook.verify(saved(tmp_path)).ok


@pytest.mark.parametrize(("by_name", "to"), [(False, None), (False, "megatron_lm"), (True, "megatron_lm")])
def test_a_resume_keeps_an_average(trained, tmp_path, by_name, to):
    folder, _ = trained(f"{LLAMA} {TP2}", 4)
    newest = saved(converted(saved(folder), tmp_path / "named")) if by_name else saved(folder)
    if to:
        shardbook.average([saved(folder, SAVED // 2), newest], tmp_path / "mean", to=to)
    else:
        shardbook.average([saved(folder, SAVED // 2), newest], saved(tmp_path / "mean"))
        tracked(tmp_path / "mean")
    assert not shardbook.diff(tmp_path / "mean", newest, no_optimizer=True).equal
    mean = shardbook.open(tmp_path / "mean").tensors
    stepped = after_a_still_step(f"{LLAMA} {TP2}", tmp_path / "mean", 2).tensors
    assert all(torch.equal(mean[name].read(), stepped[name].read()) for name in mean if "optimizer" not in name)


ENDS_COUNT = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
SHARED = "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate"
GATHERING = "--moe-token-dispatcher-type allgather"  # gloo cannot gather the uneven pieces of the other dispatcher
LAYOUTS = {
    "biases": (f"{TP2} {PP2}", 4, "te"),
    "loss_scale": (f"{LLAMA} --fp16 --initial-loss-scale 64 --loss-scale-window 3", 1, "local"),
    "uneven": (f"{LLAMA} {UNTIED} {PP2} --decoder-first-pipeline-num-layers 1", 2, "local"),
    "ends_count": (f"{LLAMA} {UNTIED} --pipeline-model-parallel-size 3 {ENDS_COUNT}", 3, "local"),
    "mtp": (f"{LLAMA} {UNTIED} {PP2} --mtp-num-layers 1 --pipeline-model-parallel-layout Et|t*2|t|mL", 2, "te"),
    "latent": (f"{LLAMA} {MLA} --qk-layernorm --mtp-num-layers 2", 1, "te"),
    "expert_tp": (f"{MOE} {EP2} --expert-tensor-parallel-size 2 --moe-grouped-gemm {GATHERING}", 4, "te"),
    "dense_stage": (f"{MOE} {EP2} {VIRTUAL} --moe-layer-freq [0,1,1,1] {SHARED}", 4, "local"),
}


@pytest.mark.parametrize(("flags", "ranks", "spec"), LAYOUTS.values(), ids=LAYOUTS)
def test_other_layouts_resume_exactly(trained, tmp_path, flags, ranks, spec):
    folder, losses = trained(flags, ranks, spec)
    assert distance(flags, converted(saved(folder), tmp_path), losses, ranks, spec) == 0


def test_the_first_of_copies_that_have_drifted_apart_counts(trained, tmp_path):
    """Without sequence parallelism, the ranks' copies of the latent projections get different gradients here."""
    flags = f"{LLAMA} {MLA} --qk-layernorm {TP2}"
    folder, losses = trained(flags, 2, "te")
    assert distance(flags, converted(saved(folder), tmp_path), losses, 2, "te") < CLOSE
