"""Megatron-LM's folders, built here with ``torch.save``: no sample comes from its trainer."""

import itertools
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import case
from rank_layouts import assert_same, gpt, rank_state, read_all
from shardbook.errors import CheckpointError, DamagedCheckpointError


def save_rank(run, folder, **state):
    (run / "iter_0000007" / folder).mkdir(parents=True, exist_ok=True)
    (run / "latest_checkpointed_iteration.txt").write_text("7")
    torch.save({"iteration": 7, **state}, run / "iter_0000007" / folder / "model_optim_rng.pt")


def save_run(run, weights, tp=1, stages=([[0, 1, 2, 3]],), ep=1, experts=0, **more):
    """`stages` gives, for each pipeline rank, the layers of each of its chunks."""
    args = Namespace(
        num_layers=4,
        swiglu=True,
        untie_embeddings_and_output_weights="output_layer.weight" in weights,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=len(stages),
        expert_model_parallel_size=ep,
        **more,
    )
    for rank, (stage, chunks), group in itertools.product(range(tp), enumerate(stages), range(ep)):
        mine = range(group * experts // ep, (group + 1) * experts // ep)
        models = {
            f"model{index}" if len(chunks) > 1 else "model": rank_state(
                weights, rank, tp, held, 0 in held, 3 in held, mine
            )
            for index, held in enumerate(chunks)
        }
        folder = (
            f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if len(stages) > 1 else "") + (f"_{group:03d}" if ep > 1 else "")
        )
        rest = {"optimizer": {"state": {}}, "rng_state": [np.arange(3)], "opt_param_scheduler": {"num_steps": 56}}
        save_rank(run, folder, args=args, checkpoint_version=3.0, **models, **rest)
    return run


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tp": 2, "stages": [[[0, 1]], [[2, 3]]]},
        {"stages": [[[0]], [[1, 2, 3]]]},
        {"tp": 2, "stages": [[[0], [2]], [[1], [3]]], "virtual_pipeline_model_parallel_size": 2},
        {"ep": 4, "experts": 8},
        {"tp": 2, "stages": [[[0, 1]], [[2, 3]]], "ep": 2, "experts": 4},
    ],
    ids=["one", "tp2-pp2", "uneven", "virtual", "ep4", "tp2-pp2-ep2"],
)
def test_rank_files_merge(tmp_path, layout, tied):
    weights = gpt(experts=layout.get("experts", 0), tied=tied)
    checkpoint = shardbook.open(save_run(tmp_path, weights, **layout))
    assert_same(read_all(checkpoint), weights)
    assert (checkpoint.format, checkpoint.step, checkpoint.problems) == ("megatron_lm", 7, ())
    assert checkpoint.common.keys() == {"iteration", "args", "checkpoint_version", "opt_param_scheduler"}
    assert checkpoint.details["optimizer"].startswith("not read")


# A row is named part (1 = query, 2 = key, 3 = value), head, position. Two heads of size 2 on each of two ranks.
@pytest.mark.parametrize(
    ("version", "rows"),
    [
        (None, [100, 101, 110, 111, 200, 201, 210, 211, 300, 301, 310, 311]),
        (1.0, [100, 200, 300, 101, 201, 301, 110, 210, 310, 111, 211, 311]),
        (2.0, [100, 101, 200, 201, 300, 301, 110, 111, 210, 211, 310, 311]),
    ],
)
def test_legacy_nesting_and_old_qkv_orders(tmp_path, version, rows):
    args = Namespace(hidden_size=8, num_attention_heads=4, model_parallel_size=2)
    for rank in range(2):
        bias = torch.tensor(rows) + 20.0 * rank
        layer = {"weight": torch.stack([bias, -bias], 1), "bias": bias}
        model = {
            "embedding": {"word_embeddings": {"weight": torch.full((1, 2), float(rank))}},
            "transformer": {f"layers.0.attention.query_key_value.{kind}": layer[kind] for kind in layer},
        }
        stated = {"checkpoint_version": version} if version else {}
        save_rank(tmp_path, f"mp_rank_0{rank}", args=args, model={"language_model": model}, **stated)
    expected = torch.tensor(
        [100.0, 101, 200, 201, 300, 301, 110, 111, 210, 211, 310, 311]
        + [120, 121, 220, 221, 320, 321, 130, 131, 230, 231, 330, 331]
    )
    assert_same(
        read_all(shardbook.open(tmp_path), "language_model."),
        {
            "embedding.word_embeddings.weight": torch.tensor([[0.0, 0], [1, 1]]),
            "encoder.layers.0.self_attention.query_key_value.weight": torch.stack([expected, -expected], 1),
            "encoder.layers.0.self_attention.query_key_value.bias": expected,
        },
    )


def test_the_legacy_copy_for_the_head_is_dropped(tmp_path):
    args, table = Namespace(pipeline_model_parallel_size=2), {"weight": torch.rand(4, 2)}
    first = {"language_model": {"embedding": {"word_embeddings": table}}}
    save_rank(tmp_path, "mp_rank_00_000", args=args, model=first)
    save_rank(tmp_path, "mp_rank_00_001", args=args, model={"word_embeddings_for_head": table})
    assert list(shardbook.open(tmp_path).tensors) == ["language_model.embedding.word_embeddings.weight"]


def test_damaged_runs(tmp_path):
    iteration = save_run(tmp_path, gpt(), tp=2) / "iter_0000007"
    with pytest.raises(CheckpointError, match="part of the megatron_lm checkpoint"):
        shardbook.open(iteration / "mp_rank_00" / "model_optim_rng.pt")
    torch.save({"iteration": 6}, iteration / "mp_rank_01" / "model_optim_rng.pt")
    with pytest.raises(DamagedCheckpointError, match="different steps"):
        shardbook.open(tmp_path)
    shutil.rmtree(iteration / "mp_rank_01")
    with pytest.raises(DamagedCheckpointError, match="mp_rank_01/model_optim_rng.pt is missing"):
        shardbook.open(iteration)
    for text, message in [("8", "selects iter_0000008, which is missing"), ("", "should hold a number")]:
        (tmp_path / "latest_checkpointed_iteration.txt").write_text(text)
        with pytest.raises(DamagedCheckpointError, match=message):
            shardbook.open(tmp_path)


@pytest.mark.parametrize(("tracker", "name"), [(b"\xef\xbb\xbf12\r\n", "iter_0000012"), (b"release\n", "release")])
def test_the_tracker_selects_a_distributed_checkpoint(tmp_path, tracker, name):
    source = case("nemo", "gpt_nemo2")
    shutil.copytree(source / "checkpoint" / "weights", tmp_path / name)
    (tmp_path / "latest_checkpointed_iteration.txt").write_bytes(tracker)
    for path in (tmp_path, tmp_path / name):
        checkpoint = shardbook.open(path)
        assert (checkpoint.format, checkpoint.location.name) == ("megatron_lm", name)
        assert checkpoint.step == (None if name == "release" else 12)
        assert_same(read_all(checkpoint), load_file(source / "expected.safetensors"))
