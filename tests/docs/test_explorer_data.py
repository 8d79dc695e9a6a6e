import runpy
from pathlib import Path

import pytest
import torch

import corpus
import shardbook
from shardbook.geometry import Box
from shardbook.training import GPTConfig, Trainer

explorer = runpy.run_path(Path(__file__).resolve().parents[2] / "docs/_ext/explorer.py")


def test_the_explorers_chunks_are_those_of_a_real_save(tmp_path):
    config = GPTConfig(**explorer["MODEL"])
    shardbook.launch(lambda: Trainer(config, tp=2).save(tmp_path / "saved"), 6)
    stored = shardbook.open(tmp_path / "saved").tensors

    data = explorer["dense"]()
    for state, prefix in (("weights", ""), ("moments", explorer["MOMENT"])):
        written = [data["boxes"][number] for rank in data["layouts"]["2,1,3"] for number in rank[state]["writes"]]
        assert len(data["tensors"]) == 6
        for index, (key, _) in enumerate(data["tensors"]):
            shown = [(offset, shape) for tensor, offset, shape in written if tensor == index]
            assert sorted(shown) == sorted(stored[prefix + key].boxes), prefix + key


@pytest.fixture(scope="module")
def experts():
    return explorer["experts"]()


def boxes_of(data, numbers, tensor):
    return sorted(Box(*data["boxes"][number][1:]) for number in numbers if data["boxes"][number][0] == tensor)


def test_the_explorers_experts_are_those_that_megatron_saved_at_ep2(experts):
    stored = shardbook.open(corpus.case("models", "qwen3_moe_mlm_te_ep2") / "checkpoint").tensors
    assert len(experts["tensors"]) == 2
    for tensor, (key, shape) in enumerate(experts["tensors"]):
        assert shape == stored[key].shape
        shown = [boxes_of(experts, rank["weights"]["writes"], tensor) for rank in experts["layouts"]["1,2,1"]]
        assert dict(enumerate(shown)) == {rank: sorted(boxes) for rank, boxes in stored[key].boxes_by_rank.items()}


def test_each_rank_holds_the_part_of_its_experts_that_chunking_gives_it(experts):
    fc1, fc2 = (torch.arange(torch.Size(shape).numel()).reshape(shape) for _, shape in experts["tensors"])
    assert len(experts["layouts"]) == 18
    for layout, ranks in experts["layouts"].items():
        tp, ep, dp = map(int, layout.split(","))
        assert len(ranks) == tp * ep * dp
        for number, rank in enumerate(ranks):
            part, group, replica = number % tp, number // tp % ep, number // (tp * ep)  # Megatron's tp-ep-dp
            assert rank["place"] == [part, group, replica]
            gate, up = fc1.chunk(ep, 1)[group].chunk(2, 2)
            rows = torch.cat([gate.chunk(tp, 2)[part], up.chunk(tp, 2)[part]], 2)
            columns = fc2.chunk(ep, 1)[group].chunk(tp, 3)[part]
            for tensor, (whole, expected) in enumerate([(fc1, rows), (fc2, columns)]):
                held = [whole[box.slices].flatten() for box in boxes_of(experts, rank["weights"]["holds"], tensor)]
                assert torch.equal(torch.cat(held), expected.flatten()), (layout, number)
            assert rank["weights"]["writes"] == ([] if replica else rank["weights"]["holds"])
