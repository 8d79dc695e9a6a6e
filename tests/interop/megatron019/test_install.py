"""Megatron-LM's unmodified trainer, with and without `megatron_io.install()`."""

import re
import shlex
import shutil

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

import shardbook
from real_megatron import PeerError, Trained, train, trainer
from shardbook.dist_checkpointing import load_common_state_dict
from shardbook.errors import DamagedCheckpointError
from shardbook.storage.manifest import MANIFEST

FLAGS = shlex.split("""
    --num-layers 2 --hidden-size 16 --ffn-hidden-size 32 --num-attention-heads 4 --swiglu --disable-bias-linear
    --seq-length 8 --max-position-embeddings 8 --vocab-size 64 --micro-batch-size 1 --global-batch-size 2
    --lr 1e-2 --train-iters 7 --bf16 --use-distributed-optimizer
""")
ASYNC = ["--async-save", "--use-persistent-ckpt-worker"]
DENSE = ["--tensor-model-parallel-size", 2]
MOE = ["--num-experts", 4, "--expert-model-parallel-size", 2, "--moe-token-dispatcher-type", "alltoall"]
TRACKER = "latest_checkpointed_iteration.txt"


def install_and_train(flags, prepare):
    import warnings

    import trainer

    from shardbook.errors import CheckpointWarning
    from shardbook.training import megatron_io

    warnings.simplefilter("always", CheckpointWarning)
    if [megatron_io.install(), megatron_io.install()] != [True, True]:
        raise RuntimeError("Not installed")
    if prepare:
        prepare()
    return trainer.train(flags)


def installed(flags, ranks=1, prepare=None):
    results = trainer().run_with_shardbook(install_and_train, ranks, list(map(str, [*FLAGS, *flags])), prepare)
    return Trained(*results[-1], trainer().log)


def plain(flags, ranks=1):
    return train([*FLAGS, *flags], ranks)


def saving(folder, interval):
    return ["--save", folder, "--save-interval", interval]


def loading(folder, step):
    return ["--load", folder, "--ckpt-step", step]


def assert_resumes(run, step, whole):
    assert run.start == step
    assert run.losses == {later: loss for later, loss in whole.losses.items() if later > step}
    assert "CheckpointWarning" not in run.log


def writers_of_attention(folder):
    """The ranks whose files hold the attention's weights."""
    stored = FileSystemReader(folder).read_metadata().storage_data
    files = {place.relative_path for item, place in stored.items() if re.match("decoder.*attention.*weight", item.fqn)}
    return {int(name.split("_")[2]) for name in files}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """An uninterrupted run of plain Megatron on one rank, and its folder."""
    folder = tmp_path_factory.mktemp("reference")
    return plain([*saving(folder, 2), "--verify-integrity"]), folder


@pytest.mark.parametrize(("layout", "ranks"), [(DENSE, 4), (MOE, 2)], ids=["tp2_dp2", "moe_ep2"])
def test_a_run_passes_back_and_forth_exactly(tmp_path, layout, ranks):
    a, b, c, d = (tmp_path / name for name in "abcd")
    whole = plain([*layout, *saving(a, 2)], ranks)
    ours = installed([*layout, *loading(a, 2), *saving(b, 3)], ranks)
    assert_resumes(ours, 2, whole)
    theirs = plain([*layout, *loading(b, 3), *saving(c, 4), *ASYNC, "--async-strategy", "mcore"], ranks)
    assert_resumes(theirs, 3, whole)
    ours_async = installed([*layout, *loading(c, 4), *saving(d, 5), *ASYNC, "--ckpt-fully-parallel-load"], ranks)
    assert_resumes(ours_async, 4, whole)
    assert_resumes(plain([*layout, *loading(d, 5)], ranks), 5, whole)

    assert ours.log.count("[shardbook] Loading") == ours_async.log.count("[shardbook] Loading") == 1
    assert "scheduled an async checkpoint save" in ours_async.log
    assert "--async-ckpt-cpu-priority" in ours_async.log.partition("[shardbook] Threads")[2].partition("\n")[0]
    assert [(run / "iter_0000007" / MANIFEST).exists() for run in (a, b, c, d)] == [False, True, False, True]
    for run in (b, d):
        assert (run / TRACKER).read_text() == "7"
        assert ranks - 1 in writers_of_attention(run / "iter_0000007")  # of which it holds only a replica


def test_a_flipped_bit_is_refused_where_megatron_trains_on(tmp_path, reference):
    whole, folder = reference
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "iter_0000004/integrity.json").unlink()
    weight = shardbook.open(tmp_path / "iter_0000004").tensors["decoder.layers.self_attention.linear_proj.weight"]
    values = weight.read()[0].view(-1).view(torch.uint8).numpy().tobytes()
    (file,) = (each for each in (tmp_path / "iter_0000004").glob("*.distcp") if values in each.read_bytes())
    file.write_bytes(file.read_bytes().replace(values, values[:1] + bytes([values[1] ^ 0x20]) + values[2:]))

    assert plain(loading(tmp_path, 4)).losses[5] != whole.losses[5]
    with pytest.raises(PeerError, match="DamagedCheckpointError.*linear_proj"):
        installed(loading(tmp_path, 4))


def die_before_the_commit_of_step_4():
    import os
    import signal

    from shardbook.storage.commit import Stage

    commit = Stage.commit
    Stage.commit = lambda stage: os.kill(os.getpid(), signal.SIGKILL) if "0004" in stage.target.name else commit(stage)


def die_while_the_tracker_is_rewritten():
    import os
    import signal

    from megatron.training import checkpointing

    real_open = checkpointing.maybe_msc.open

    def open_and_die(path, mode="r", **options):
        if mode == "w" and os.path.exists(path):
            with real_open(path, mode, **options):
                os.kill(os.getpid(), signal.SIGKILL)
        return real_open(path, mode, **options)

    checkpointing.maybe_msc.open = open_and_die


@pytest.mark.parametrize(
    ("kill", "mode"),
    [(die_before_the_commit_of_step_4, ASYNC), (die_while_the_tracker_is_rewritten, [])],
    ids=["writing", "tracker"],
)
def test_a_kill_during_a_save_leaves_a_run_that_resumes(tmp_path, reference, kill, mode):
    with pytest.raises(RuntimeError, match="A rank died"):
        installed([*saving(tmp_path, 2), *mode], prepare=kill)
    step = tmp_path / "iter_0000004"
    assert list(step.rglob("*.distcp"))
    (step / "notes.txt").write_text("mine")

    assert_resumes(installed(["--load", tmp_path, *saving(tmp_path, 2), *mode]), 2, reference[0])
    assert (step / "notes.txt").read_text() == "mine"
    assert [each.name for each in tmp_path.rglob(".*") if each.name not in (".metadata", MANIFEST)] == []
    assert_resumes(plain(loading(tmp_path, 4)), 4, reference[0])


def test_each_saves_over_the_other_s_steps_and_checks_its_sha_256(tmp_path, reference):
    whole, folder = reference
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    step = tmp_path / "iter_0000004"
    (step / ".metadata").unlink()  # as when Megatron is killed in its own save
    (step / "metadata.json").unlink()
    assert_resumes(installed([*loading(tmp_path, 2), *saving(tmp_path, 2), "--verify-integrity"]), 2, whole)
    assert_resumes(plain([*loading(tmp_path, 4), *saving(tmp_path, 2), "--verify-integrity", "--seed", 5]), 4, whole)
    with pytest.raises(DamagedCheckpointError, match=f"delete {MANIFEST}"):  # Megatron has left ours behind
        load_common_state_dict(tmp_path / "iter_0000006")
    (tmp_path / "iter_0000006" / MANIFEST).unlink()
    assert shardbook.open(tmp_path / "iter_0000006").common["args"].seed == 5

    (step / "integrity.json").unlink()
    with pytest.raises(PeerError, match="Integrity manifest not found"):
        installed([*loading(tmp_path, 4), "--verify-integrity"])


def test_strictness_is_the_trainer_s(reference):
    with pytest.raises(PeerError, match="^CheckpointError.*optimizer"):
        installed([*loading(reference[1], 2), "--no-load-optim", "--dist-ckpt-strictness", "raise_all"])


def test_another_format_is_named_and_left_to_megatron(tmp_path):
    run = installed([*saving(tmp_path, 7), "--ckpt-format", "torch"])
    assert run.log.count("Shardbook does not handle --ckpt-format torch,") == 1
    assert (tmp_path / "iter_0000007/mp_rank_00/model_optim_rng.pt").exists()


def train_with_our_strategy_in_the_context(flags, install):
    import trainer
    from megatron.training import training

    from shardbook.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
    from shardbook.training import megatron_io

    class Announcing(TorchDistSaveShardedStrategy):
        def save(self, *args):
            print("our strategy ran")
            super().save(*args)

    def setup(*args, checkpointing_context, **options):
        checkpointing_context["save_strategy"] = Announcing()
        return real_setup(*args, checkpointing_context=checkpointing_context, **options)

    real_setup, training.setup_model_and_optimizer = training.setup_model_and_optimizer, setup
    if install:
        megatron_io.install()
    trainer.train(flags)


def test_our_strategy_is_used_or_refused_and_never_ignored(tmp_path):
    flags = list(map(str, [*FLAGS, *saving(tmp_path, 7)]))
    with pytest.raises(PeerError, match=r"Announcing, which it would ignore.*install\(\)"):
        trainer().run_with_shardbook(train_with_our_strategy_in_the_context, 1, flags, False)
    assert not (tmp_path / TRACKER).exists()
    trainer().run_with_shardbook(train_with_our_strategy_in_the_context, 1, flags, True)
    assert "our strategy ran" in trainer().log
