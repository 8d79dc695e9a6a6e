"""Have real DeepSpeed write the samples that the guide and the gallery open, under tests/data/corpus/deepspeed.

Run it from the repository's root: ``PYTHONPATH=tests python tests/interop/deepspeed/make_samples.py``.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch

import shardbook
from corpus import BUNDLED
from real_deepspeed import run_jobs

GPT = {"world_size": 3, "zero": {"stage": 3}, "steps": 15, "more_steps": 15}
CPU = {"device": "cpu"}
COUNTING = {
    "stage1": {"stage": 1},
    "stage2": {"stage": 2},
    "stage2_offload": {"stage": 2, "offload_optimizer": CPU},
    "stage3_offload": {"stage": 3, "offload_optimizer": CPU, "offload_param": CPU},
    "stage3": {"stage": 3},
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def keep(name, runs, **about):
    sample = BUNDLED / "deepspeed" / name
    shutil.rmtree(sample, ignore_errors=True)
    for run in runs:
        shutil.copytree(
            run / "checkpoint", sample / "checkpoint", ignore=shutil.ignore_patterns("*.py"), dirs_exist_ok=True
        )
    writer = shardbook.open(sample / "checkpoint").details["writer"]
    write_json(sample / "about.json", {"writer": writer, "made_by": "tests/interop/deepspeed/make_samples.py", **about})
    return sample


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    run_jobs(
        scratch, {"gpt": GPT} | {tag: {"world_size": 2, "zero": zero, "tag": tag} for tag, zero in COUNTING.items()}
    )
    keep("counting", [scratch / tag for tag in COUNTING], tags=COUNTING)
    result = torch.load(scratch / "gpt/result.pt")
    # The losses are those of the whole run, which went on after it saved.
    sample = keep("gpt_zero3", [scratch / "gpt"], job=GPT, sizes=result["sizes"], losses=result["losses"])
    write_json(sample / "config.json", result["config"])
