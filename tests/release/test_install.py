"""The last commit, installed as users install it, works outside the checkout with its core dependencies alone."""

import os
import subprocess
import sys

import pytest

from peers import ROOT, environment_with_torch, pip_install

RESHARD = """
import importlib, pathlib, pkgutil, sys, torch, torch.distributed as dist, shardbook
from shardbook import dist_checkpointing

def shard(data):
    offsets = (0, dist.get_rank(), dist.get_world_size())
    return {"w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", data, offsets)}

shardbook.launch(lambda: dist_checkpointing.save(shard(torch.arange(8.0).chunk(4)[dist.get_rank()]), "saved"), 4)
print(shardbook.launch(lambda: dist_checkpointing.load(shard(torch.empty(4)), "saved")["w"].tolist(), 2))

package = pathlib.Path(shardbook.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
for module in pkgutil.walk_packages(shardbook.__path__, "shardbook."):
    try:
        if module.name != "shardbook.__main__":
            importlib.import_module(module.name)
    except (ImportError, shardbook.CheckpointError) as error:
        assert "pip install" in str(error), module.name
"""


def from_wheel(folder):
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./clone"], cwd=folder, check=True)
    [wheel] = folder.glob("shardbook-*.whl")
    return wheel


def from_git(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_install(source, tmp_path):
    python = environment_with_torch(tmp_path / "venv")
    pip_install(python, source(tmp_path))
    environ = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "SHARDBOOK_PRELOAD")}

    def run(program, *arguments, status=0):
        command = [python.with_name(program), *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    assert run("python", "-c", RESHARD) == "[[0.0, 1.0, 2.0, 3.0], [4.0, 5.0, 6.0, 7.0]]\n"
    assert "torch_dist" in run("shardbook", "inspect", "saved")
    run("shardbook", "convert", "saved", "saved.safetensors", "--to", "safetensors")
    run("shardbook", "verify", "saved.safetensors")
    run("shardbook", "diff", "saved", "saved.safetensors")

    # Each missing extra names the command that installs it, before anything would touch a network.
    for arguments in (["saved", "--plot", "saved.png"], ["s3://bucket/saved"]):
        message = run("shardbook", "inspect", *arguments, status=2)
        assert "pip install" in message and "Traceback" not in message
