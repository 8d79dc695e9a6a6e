"""Count the bytes that `shardbook inspect` reads and writes on a large plain .nemo.

The archive is made with tarfile and torch.save. The counts are the kernel's, from /proc/self/io.
"""

import argparse
import contextlib
import io
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import torch

import shardbook


def pack(folder, layers):
    """16 MiB a layer, in the ten or so tensors that a transformer layer has."""
    shapes = {f"matrix{n}": (1024, 1024) for n in range(8)} | {"norm0": (1024,), "norm1": (1024,)}
    weights = {
        f"layers.{layer}.{name}": torch.full(shape, layer, dtype=torch.bfloat16)
        for layer in range(layers)
        for name, shape in shapes.items()
    }
    torch.save(weights, folder / "model_weights.ckpt")
    (folder / "model_config.yaml").write_text(f"num_layers: {layers}\n")
    path = folder / f"{layers}.nemo"
    with tarfile.open(path, "w") as archive:
        for name in ("model_config.yaml", "model_weights.ckpt"):
            archive.add(folder / name, f"./{name}")
            (folder / name).unlink()
    return path


def counters():
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["rchar"]), int(fields["wchar"]), time.perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--folder", help="needs twice the size of the archive")
    arguments = parser.parse_args()
    sys.dont_write_bytecode = True

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch, contextlib.redirect_stdout(io.StringIO()):
        shardbook.inspect(pack(Path(scratch), 1))  # so that importing is not counted
        path = pack(Path(scratch), arguments.layers)
        tempfile.tempdir = os.environ["TMPDIR"] = f"{scratch}/absent"
        before = counters()
        report = str(shardbook.inspect(path))
        read, written, seconds = (after - start for after, start in zip(counters(), before, strict=True))
        size = path.stat().st_size
    if "layers." not in report:
        raise SystemExit(f"The report lists no tensor:\n{report}")
    print(f"{size / 2**30:.2f} GiB, {10 * arguments.layers} tensors, in {seconds:.2f} s")
    print(f"read {read:,} bytes ({read / size:.3%}; the target is under 1%), wrote {written:,} (the target is 0)")
    if read >= size / 100 or written:
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
