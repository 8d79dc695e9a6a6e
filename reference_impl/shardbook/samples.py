"""Finds the small checkpoints, written by the real tools, that the guide's examples open."""

from pathlib import Path

from shardbook.errors import CheckpointError


def sample(name: str) -> Path:
    """Return the path of a sample, such as ``"megatron/<case>/checkpoint"``.

    Looks for an unpacked ``samples/`` folder, or a clone's ``tests/data/corpus/``, in the current folder and above
    it, and then in the clone that the package runs from. Nothing is downloaded.
    """
    here = Path.cwd()
    for base in (here, *here.parents, Path(__file__).resolve().parents[2]):
        for folder in ("samples", "tests/data/corpus"):
            if (base / folder / name).exists():
                return base / folder / name
    raise CheckpointError(
        f"The sample {name!r} was not found. Run this inside a clone of Shardbook, or unpack samples.tar.gz, "
        f"from the guide's page 'Sample checkpoints', in {here}."
    )
