"""Files that NeMo, Lightning and Megatron wrote."""

import json

import pytest
from safetensors.torch import load_file

import shardbook
from corpus import cases, same_bits
from shardbook.checkpoint import Arrangement
from shardbook.formats import registry
from shardbook.models import parallel

CASES = [case for pattern in ("nemo_*", "ckpt_*", "gpt_*") for case in cases("nemo", pattern)]


def expectations():
    for case in CASES:
        if (case / "expected_by_file").is_dir():
            for expected in sorted((case / "expected_by_file").iterdir()):
                yield pytest.param(case / "checkpoint" / f"{expected.stem}.ckpt", expected, id=expected.stem)
        else:
            yield pytest.param(next(case.glob("checkpoint*")), case / "expected.safetensors", id=case.name)


def assert_weights(checkpoint, expected):
    assert {name for name in checkpoint.tensors if not name.startswith("optimizer.")} == expected.keys()
    for name, tensor in expected.items():
        assert same_bits(checkpoint.tensors[name].read(), tensor), name


@pytest.mark.parametrize(("path", "expected"), list(expectations()))
def test_opens_bit_for_bit_and_is_copied_faithfully(path, expected, tmp_path):
    checkpoint = shardbook.open(path)
    about = next(folder / "about.json" for folder in path.parents if (folder / "about.json").exists())
    assert checkpoint.format == json.loads(about.read_text())["format"].removesuffix("-run")
    assert not checkpoint.problems
    assert_weights(checkpoint, load_file(expected))
    if checkpoint.format == "nemo2":
        return
    if checkpoint.arrangement is Arrangement.RANK_FILES and checkpoint.format == "nemo":
        checkpoint = parallel.split(checkpoint, checkpoint.parallel)
    registry.write(checkpoint, tmp_path / "copy", checkpoint.format)
    copy = shardbook.open(tmp_path / "copy")
    assert_weights(copy, load_file(expected))
    for field in ("format", "config", "step"):
        assert getattr(copy, field) == getattr(checkpoint, field)
    for field in ("tensors", "objects", "common", "artifacts"):
        assert getattr(copy, field).keys() == getattr(checkpoint, field).keys()
    for detail in ("weights", "layout", "backend"):
        assert copy.details.get(detail) == checkpoint.details.get(detail)
    assert all(copy.artifacts[name].read_bytes() == file.read_bytes() for name, file in checkpoint.artifacts.items())
