"""torchtitan starts from a folder on two FSDP2 ranks, trains a step, and saves it with its optimizer.

Usage: titan_loads.py FOLDER CONFIG OUTPUT. OUTPUT gets the logits from before and after that step, and the save.
"""

import sys
from pathlib import Path

from make_samples import run

# isort: split
import tiny
import titan
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig


def train(output):
    model = titan.build(AutoConfig.from_pretrained(sys.argv[2]))
    manager = titan.manager(fully_shard(model), output, initial_load_path=sys.argv[1], interval=1)
    assert manager.load()
    logits = {"input_ids": tiny.TOKENS, "before": titan.logits(model, tiny.TOKENS)}
    model(tiny.TOKENS[0], torch.arange(4)).square().mean().backward()
    manager.states["optimizer"].step()
    manager.save(1)
    manager.close()
    logits["after"] = titan.logits(model, tiny.TOKENS)
    if dist.get_rank() == 0:
        torch.save(logits, output / "logits.pt")


if __name__ == "__main__":
    raise SystemExit(not run(2, train, Path(sys.argv[3])))
