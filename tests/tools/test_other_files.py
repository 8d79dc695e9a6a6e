"""Every file of a source reaches the output or the report."""

import shutil
import tarfile

import pytest

import shardbook
from corpus import case
from damage import copy, names_below, put, stored
from shardbook.formats import registry

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
EXTRAS = {
    "adapter_model.safetensors",
    "adapter_config.json",
    "pytorch_model.bin",
    "README.md",
    "eval.png",
    "additional_chat_templates/tool.jinja",
    "a/b/c/d/shallower.txt",
    ".gitattributes",
    "original/params.json",
    "a/b/c/d/e/f/g/h/i/j/deep.txt",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "hf"
    shardbook.convert(stored(case("nemo", "gpt_nemo2")), path, to="hf")
    return path


@pytest.fixture
def untidy(model, tmp_path):
    path = copy(model, tmp_path)
    for name in (*EXTRAS, ".git/objects/1"):
        put(path / name, f"the text of {name}")
    (path / "circle").symlink_to(".")
    return path


def unaccounted_for(output, report):
    written = b"".join(
        file.read_bytes() for file in ([output] if output.is_file() else output.rglob("*")) if file.is_file()
    )
    return {name for name in EXTRAS if f"the text of {name}".encode() not in written and name not in str(report)}


@pytest.mark.parametrize("to", [name for name in registry.targets() if name != "peft"])
def test_convert(untidy, tmp_path, to):
    report = shardbook.convert(untidy, tmp_path / "out", to=to)
    assert unaccounted_for(tmp_path / "out", report) == set()
    dropped = [name for names in report.dropped.values() for name in names]
    assert {".git/", "circle/"} < set(dropped) and len(dropped) == len(set(dropped))
    assert not {"model.safetensors", "config.json", "shardbook.json"} & set(dropped)


def test_average_and_quantize(untidy, model, tmp_path):
    assert unaccounted_for(tmp_path / "mean", shardbook.average([model, untidy], tmp_path / "mean")) == set()
    assert unaccounted_for(tmp_path / "q", shardbook.quantize(untidy, tmp_path / "q", algorithm="int8_wo")) == set()


@pytest.mark.parametrize("packed", [False, True])
def test_files_in_and_beside_a_nemo2_checkpoint(tmp_path, packed):
    source = copy(stored(case("nemo", "gpt_nemo2")), tmp_path)
    for name in EXTRAS:
        put(source / "context" / name, f"the text of {name}")
    put(source / "weights" / "modelopt_state.pth")
    if packed:
        with tarfile.open(tmp_path / "x.nemo", "w") as archive:
            archive.add(source, ".")
    report = shardbook.convert(tmp_path / "x.nemo" if packed else source, tmp_path / "out", to="hf")
    assert unaccounted_for(tmp_path / "out", report.dropped) == set() and "weights/modelopt_state.pth" in str(report)


def test_the_other_saves_of_a_run_are_counted(tmp_path):
    run = copy(stored(case("deepspeed", "zero1_ws2_fp32")), tmp_path)
    older = names_below(shutil.copytree(run / "global_step3", run / "global_step1"))
    report = shardbook.convert(run, tmp_path / "out", to="torch_dist")
    assert list(report.dropped.values()) == [[f"global_step1/{name}" for name in older]]
    assert "global_step1/ (3 files)" in str(report)


def test_diff_names_the_files_that_one_side_has(untidy, model, tmp_path):
    other = copy(model, tmp_path / "other")
    put(other / "README.md")
    put(other / "tokenizer.json")
    report = shardbook.diff(untidy, other)
    assert report.only_in_a == {"files": sorted({*EXTRAS, ".git/", "circle/"} - {"README.md"})}
    assert report.only_in_b == {"files": ["tokenizer.json"]} and "adapter_model.safetensors" in str(report)
    assert report.equal
