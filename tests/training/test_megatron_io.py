"""Without a Megatron that it knows, `install` says so and changes nothing. The interop tests have the real one."""

import sys
import types

import pytest

from shardbook.errors import CheckpointWarning
from shardbook.training import megatron_io

TRAINER = ("training", "training.checkpointing", "training.initialize", "training.async_utils")


def pretend_megatron(monkeypatch, version, parts):
    modules = {name: types.ModuleType(name) for name in ("megatron", *(f"megatron.{part}" for part in parts))}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    modules["megatron.core"].__version__ = version
    return modules


def test_without_megatron(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron", None)
    with pytest.warns(CheckpointWarning, match="changed nothing.*cannot be imported"):
        assert megatron_io.install() is False


@pytest.mark.parametrize("version", ["0.12.3", "0.19.20", "0.19.2rc0", "0.21.0"])
def test_with_an_unknown_version(monkeypatch, version):
    modules = pretend_megatron(monkeypatch, version, ["core", *TRAINER])
    before = {name: dict(vars(module)) for name, module in modules.items()}
    with pytest.warns(CheckpointWarning, match=f"changed nothing: it knows Megatron 0.19.2, and this is {version}"):
        assert megatron_io.install() is False
    assert {name: vars(module) for name, module in modules.items()} == before


def test_with_a_clone_s_core_and_no_trainer(monkeypatch):
    pretend_megatron(monkeypatch, "0.19.2+1a2b3c4", ["core"])
    with pytest.warns(CheckpointWarning, match="changed nothing.*megatron.training"):
        assert megatron_io.install() is False
