import runpy
from pathlib import Path

import shardbook
from shardbook.training import GPTConfig, Trainer

explorer = runpy.run_path(Path(__file__).resolve().parents[2] / "docs/_ext/explorer.py")


def test_the_explorers_chunks_are_those_of_a_real_save(tmp_path):
    config = GPTConfig(**explorer["MODEL"])
    shardbook.launch(lambda: Trainer(config, tp=2).save(tmp_path / "saved"), 6)
    stored = shardbook.open(tmp_path / "saved").tensors

    data = explorer["compute"]()
    for state, prefix in (("weights", ""), ("moments", explorer["MOMENT"])):
        written = [data["boxes"][number] for rank in data["layouts"]["2,1,3"] for number in rank[state]["writes"]]
        assert len(data["tensors"]) == 6
        for index, (key, _) in enumerate(data["tensors"]):
            shown = [(offset, shape) for tensor, offset, shape in written if tensor == index]
            assert sorted(shown) == sorted(stored[prefix + key].boxes), prefix + key
