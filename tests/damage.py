"""Small checkpoints to damage, and ways to damage them. SHARDBOOK_THOROUGH=1 runs the campaigns at full size."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from shardbook.checkpoint import Checkpoint
from shardbook.cli.main import main
from shardbook.formats import registry
from shardbook.formats.destination import Destination
from shardbook.formats.writing import WriteOptions
from shardbook.objects import Objects
from shardbook.storage.location import locate
from shardbook.tensors import in_memory

THOROUGH = bool(os.environ.get("SHARDBOOK_THOROUGH"))
WRITTEN_FORMATS = ("torch_dist", "zarr", "nemo", "ckpt", "hf", "safetensors")


def write(path, tensors, format="torch_dist", objects=None, overwrite=False, **fields):
    """Write real tensors under their own names, and return `path`."""
    if format in ("hf", "nemo"):
        fields.setdefault("config", {"model_type": "toy"} if format == "hf" else {"target": "toy.Model"})
    lazy = {id(tensor): in_memory(tensor) for tensor in tensors.values()}
    named = {name: lazy[id(tensor)] for name, tensor in tensors.items()}
    registry.write(Checkpoint(format, named, objects=Objects(objects), **fields), path, format, WriteOptions(overwrite))
    return path


def begin_write(path, overwrite=False):
    """A save to `path` that is under way."""
    nothing = Checkpoint("torch_dist", {})
    return Destination(locate(path), nothing, WriteOptions(overwrite), registry.FORMATS).stage("metadata.json")


def weights(seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"first.weight": (12, 8), "first.bias": (12,), "second.weight": (8, 12)}
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def stored(case):
    """The checkpoint of a corpus case."""
    return next(path for path in sorted(case.iterdir()) if path.name.startswith("checkpoint"))


def copy(source, folder):
    """A copy of a file or folder that may be changed."""
    target = Path(folder) / source.name
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        return Path(shutil.copytree(source, target, copy_function=shutil.copyfile))
    return Path(shutil.copyfile(source, target))


def files_of(path):
    return [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())


def snapshot(path):
    return {each: each.read_bytes() for each in files_of(path)}


def put(file, text="mine"):
    """Write a file of the user's."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def names_below(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_symlink() or each.is_file())


def flip(file, offset, bit=0):
    """Flip one bit. Doing it again puts it back."""
    with open(file, "r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1 << bit]))


def find(path, values):
    """The file and the offset where these values lie, found without any of our readers."""
    data = values.contiguous().view(torch.uint8).numpy().tobytes()
    return next((file, file.read_bytes().index(data)) for file in files_of(path) if data in file.read_bytes())


def cut(file, keep=0.5):
    os.truncate(file, int(file.stat().st_size * keep))


def random_bit(files, random):
    """A file, an offset and a bit, with every bit of every file equally likely."""
    file = random.choices(files, [each.stat().st_size for each in files])[0]
    return file, random.randrange(file.stat().st_size), random.randrange(8)


def command(capsys, *arguments):
    """Run the command line in this process: its exit status, standard output and standard error."""
    with pytest.raises(SystemExit) as exit:
        main([str(each) for each in arguments])
    return exit.value.code, *capsys.readouterr()


def killed_at(step, work):
    """Run `work` in a child that is killed just before its `step`-th change to a folder. False if it made fewer."""
    if (child := os.fork()) == 0:
        try:
            steps = itertools.count()

            def count_down(event, arguments):
                creates = event == "open" and arguments[2] & os.O_CREAT
                changes = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.link", "ctypes.dlsym")
                if (creates or changes) and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(count_down)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0
