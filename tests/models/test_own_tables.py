"""A user's own table, from a file or from an installed package, and the refusal that tells them where to start."""

import os
import subprocess
import sys

import pytest

import shardbook
from real_models import assert_same, tensors_of
from shardbook import CheckpointError, convert
from shardbook.models import FAMILIES
from tiny_models import edit_config, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
TABLE = """
from dataclasses import replace
from shardbook.models import Weight, family

START = family("llama")
MINE = replace(START, name="Mine", model_type="mine")
"""


@pytest.fixture
def mine(tmp_path):
    edit_config(save_model(tmp_path / "mine"), model_type="mine")
    return tmp_path / "mine"


def command(*arguments, path=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, filter(None, [path])), *sys.path])}
    line = [sys.executable, "-m", "shardbook", *map(str, arguments)]
    return subprocess.run(line, env=environment, capture_output=True, text=True)


def test_a_file_serves_every_tool_for_one_call(mine, tmp_path):
    (table := tmp_path / "my table.py").write_text(TABLE)
    megatron = tmp_path / "megatron"
    assert command("convert", mine, megatron, "--to", "torch_dist", "--family", table).returncode == 0
    assert shardbook.inspect(megatron, family=table).model.family == "Mine"
    assert shardbook.diff(mine, megatron, family=table).equal
    shardbook.average([mine, megatron], tmp_path / "mean", to="hf", family=table)
    assert_same(tensors_of(tmp_path / "mean"), tensors_of(mine))
    edit_config(mine, num_hidden_layers=5)
    (mine / "shardbook.json").unlink(missing_ok=True)
    assert not shardbook.verify(mine, family=table).ok
    with pytest.raises(CheckpointError, match="no table for the model type 'mine'"):
        convert(megatron, tmp_path / "out", to="hf")


def test_a_table_replaces_ours_and_may_be_appended(tmp_path):
    lines = "from shardbook.models import FAMILIES\nFAMILIES.append(replace(START, name='Better'))\ndel MINE"
    (table := tmp_path / "table.py").write_text(TABLE + lines)
    before, source = list(FAMILIES), save_model(tmp_path / "llama")
    assert shardbook.inspect(source, family=table).model.family == "Better"
    assert before == FAMILIES and shardbook.inspect(source).model.family == "Llama"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is not a file"),
        ("from shardbook.models import LLAMA", "defines no Family of its own"),
        ("x = 1\ny = z", "line 2, failed: NameError: name 'z' is not defined"),
        (TABLE + "MINE = replace(MINE, weights=[START.weights])", "needs a . before it"),
        (TABLE + "MINE = replace(MINE, fixed={'qk_layer_norm': True})", "A known one is 'qk_layernorm'"),
        (TABLE + "MINE = replace(MINE, weights=[Weight('a.{i}', 'b')])", "has {i} in a name"),
        (TABLE + "MINE = replace(MINE, weights=[Weight('a', 'b', shape=(16,))])", "names the setting 16"),
        (TABLE + "MINE = replace(MINE, weights=[Weight('a', 'b', layers=[0])])", "for the `layers` of a"),
        (TABLE + "MINE = replace(MINE, built_by='(')", "not a regular expression"),
        (TABLE + "MINE = replace(MINE, weights=[*START.weights, replace(START.weights[0], hf='b')])", "two rows for"),
        ("x = (", "failed: SyntaxError"),
        ("import sys\nsys.exit(0)", "failed: SystemExit"),
    ],
)
def test_a_bad_file_is_named(mine, text, message, tmp_path):
    if text is not None:
        (tmp_path / "table.py").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        convert(mine, tmp_path / "out", to="torch_dist", family=tmp_path / "table.py")


def test_an_installed_package_registers_a_table_and_a_broken_one_is_skipped(mine, tmp_path):
    (info := tmp_path / "site/my_tables-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-tables\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[shardbook.families]\nbroken = absent:TABLE\nmine = my_tables:MINE\n")
    (tmp_path / "site/my_tables.py").write_text(TABLE)
    done = command("convert", mine, tmp_path / "out", "--to", "torch_dist", path=tmp_path / "site")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("The installed family broken (absent:TABLE) was skipped") == 1


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("llama", {"gain": 2}, "nearest family is Llama. This model has the config fields gain."),
        ("qwen2", {}, "nearest family is Qwen2. This model has the same names."),
        ("olmo2", {}, r"also has weights like model.layers.0.[\w.]+norm.weight.*lacks .*input_layernorm"),
        ("gpt_neox", {}, "No family has weights with similar names."),
    ],
)
def test_a_refusal_names_the_nearest_family_and_what_differs(model_type, fields, message, tmp_path):
    edit_config(source := save_model(tmp_path / "hf", model_type), model_type="new", **fields)
    with pytest.raises(CheckpointError, match=message):
        convert(source, tmp_path / "out", to="torch_dist")
