"""What ``--to megatron_lm`` writes, and the flags in its report, in Megatron-LM's own trainer."""

import pytest
import torch

import shardbook
from drawn_models import TRAINABLE
from real_megatron import PeerError, train
from tiny_models import eager_logits, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")

IDS = torch.arange(10, 34)[None]
JOB = "--seq-length 24 --micro-batch-size 1 --global-batch-size 4 --lr 1e-2 --hidden-dropout 0 --attention-dropout 0"
JUDGE = f"{JOB} --train-iters 1 --skip-train".split()
RUN = f"{JOB} --train-iters 5 --lr-warmup-iters 2 --lr-decay-style linear --bf16 --use-distributed-optimizer".split()


def started(name, tmp_path):
    source = save_model(tmp_path / "hf", name.partition("-")[0], **TRAINABLE[name])
    return shardbook.convert(source, tmp_path / "run", to="megatron_lm"), eager_logits(source, IDS)


@pytest.mark.parametrize("name", TRAINABLE)
def test_the_reports_flags_give_the_logits_of_transformers(name, tmp_path):
    report, expected = started(name, tmp_path)
    found = train([*JUDGE, *report.arguments, "--load", tmp_path / "run"], spec="te", ids=IDS)
    torch.testing.assert_close(found.logits, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("llama-3", 2, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"),
        ("qwen3", 2, "--tensor-model-parallel-size 2"),
        ("qwen3_moe", 2, "--expert-model-parallel-size 2"),
    ],
)
def test_the_local_spec_loads_it_on_any_layout(name, ranks, layout, tmp_path):
    report, expected = started(name, tmp_path)
    found = train([*JUDGE, *report.arguments, *layout.split(), "--load", tmp_path / "run"], ranks, ids=IDS)
    torch.testing.assert_close(found.logits, expected, rtol=0, atol=1e-5)


def test_use_checkpoint_args_restores_all_but_what_the_report_adds(tmp_path):
    _, expected = started("llama-3", tmp_path)
    flags = [*JUDGE, "--use-checkpoint-args", "--vocab-size", "50", "--load", tmp_path / "run"]
    assert (train(flags, ids=IDS).logits - expected).abs().max() > 1e-2
    found = train([*flags, "--norm-epsilon", "0.01", "--use-rope-scaling"], ids=IDS)
    torch.testing.assert_close(found.logits, expected, rtol=0, atol=1e-5)


def test_the_trainer_ignores_the_factor_of_llama_3s_rope_as_the_report_warns(tmp_path):
    rope = TRAINABLE["llama-3"]["rope_parameters"]
    by_8 = save_model(tmp_path / "by_8", **TRAINABLE["llama-3"])
    source = save_model(tmp_path / "hf", **TRAINABLE["llama-3"] | {"rope_parameters": rope | {"factor": 32.0}})
    report = shardbook.convert(source, tmp_path / "run", to="megatron_lm")
    assert "ignores --rope-scaling-factor" in str(report)
    found = train([*JUDGE, *report.arguments, "--load", tmp_path / "run"], ids=IDS).logits
    errors = [(found - eager_logits(each, IDS)).abs().max() for each in (by_8, source)]
    assert errors[0] < 1e-5 < errors[1]


def test_a_bare_checkpoint_is_not_loaded_as_its_report_says(tmp_path):
    report, _ = started("qwen3", tmp_path)
    assert "--to megatron_lm" in str(shardbook.convert(tmp_path / "hf", tmp_path / "bare", to="torch_dist"))
    with pytest.raises(PeerError, match="exit"):
        train([*JUDGE, *report.arguments, "--load", tmp_path / "bare"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Five steps from a converted model, saved into the same folder after each, and the flags and losses of that."""
    folder = tmp_path_factory.mktemp("trained")
    flags = [*RUN, *started("qwen3", folder)[0].arguments]
    trained = train([*flags, "--load", folder / "run", "--save", folder / "run", "--save-interval", "3"])
    assert trained.start == 0
    return folder / "run", flags, trained.losses


def test_an_iteration_resumes_exactly_with_no_flag(run, tmp_path):
    folder, flags, losses = run
    shardbook.convert(folder / "iter_0000003", tmp_path / "moved", to="megatron_lm")
    resumed = train([*flags, "--load", tmp_path / "moved"])
    assert (resumed.start, resumed.losses) == (3, {step: losses[step] for step in (4, 5)})


def test_weights_alone_start_the_schedule_and_the_data_again(run, tmp_path):
    folder, flags, _ = run
    report = shardbook.convert(folder / "iter_0000003", tmp_path / "alone", to="megatron_lm", no_optimizer=True)
    assert "The learning rate begins again" in str(report)
    finetuned = tmp_path / "finetuned"
    shardbook.convert(folder / "iter_0000003", finetuned, to="megatron_lm")
    expected = train([*flags, "--load", finetuned, "--finetune"])
    assert train([*flags, "--load", tmp_path / "alone"])[:2] == (0, expected.losses)


def test_the_flags_that_the_report_gives_for_a_dropped_optimizer_resume(run, tmp_path):
    folder, flags, losses = run
    report = shardbook.convert(folder / "iter_0000003", tmp_path / "iter_0000003", to="torch_dist", no_optimizer=True)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    assert "needs --no-load-optim. " in str(report)
    resumed = train([*flags, "--load", tmp_path, "--no-load-optim"])
    # The warm-up starts from a rate of 0, so the next step changes nothing, unlike that of the run.
    assert (resumed.start, resumed.losses[4]) == (3, losses[4]) and resumed.losses[5] != losses[5]


def test_an_average_starts_a_run(run, tmp_path):
    folder, _, _ = run
    steps = [folder / "iter_0000003", folder / "iter_0000005"]
    shardbook.average(steps, tmp_path / "mean", to="megatron_lm", no_optimizer=True)
    shardbook.average(steps, tmp_path / "hf", to="hf")
    found = train([*JUDGE, *shardbook.inspect(tmp_path / "mean").arguments, "--load", tmp_path / "mean"], ids=IDS)
    torch.testing.assert_close(found.logits, eager_logits(tmp_path / "hf", IDS), rtol=0, atol=1e-5)
