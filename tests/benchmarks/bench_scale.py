"""A simulation: plan, validate and inspect a 405B-parameter checkpoint for thousands of ranks, in one process.

The package's own functions get the messages that each rank would send. No tensor exists and no network is used.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import pickle
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from benchmarks.saving.running import record
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.dist_checkpointing.validation import check_claims, claims_of
from shardbook.formats.distributed import torch_dist
from shardbook.formats.distributed.folder import COMMON, MARKER, CheckpointingConfig
from shardbook.storage.location import locate
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.output import Output
from shardbook.storage.sink import Digest
from shardbook.tools.inspect import inspect

TP, PP, LAYERS, HIDDEN, FFN, VOCABULARY = 8, 16, 126, 16_384, 53_248, 128_256
#: Each weight's shape, and the axis that tensor parallelism cuts.
LAYER = {
    "qkv": ((HIDDEN + 2 * 1024, HIDDEN), 0),
    "proj": ((HIDDEN, HIDDEN), 1),
    "fc1": ((2 * FFN, HIDDEN), 0),
    "fc2": ((HIDDEN, FFN), 1),
    "norm1": ((HIDDEN,), None),
    "norm2": ((HIDDEN,), None),
}
STATES = ("fp32_param", "exp_avg", "exp_avg_sq")


def buckets(stage):
    """The weights of a pipeline stage as (key, global shape, layer, cut axis), in one list for each layer."""
    for layer in range(stage * LAYERS // PP, (stage + 1) * LAYERS // PP):
        yield [(f"decoder.layers.{name}", (LAYERS, *shape), (layer,), axis) for name, (shape, axis) in LAYER.items()]
    if stage in (0, PP - 1):
        yield [("output" if stage else "embedding", (VOCABULARY, HIDDEN), (), 0)]


def shards(tp, stage, dp, dp_size):
    """One rank's bf16 weights, and its range of each flattened bucket of Adam state."""
    for bucket in buckets(stage):
        places = []
        for key, shape, layer, axis in bucket:
            local = [length // TP if at == axis else length for at, length in enumerate(shape[len(layer) :])]
            offset = (*layer, *(tp * length if at == axis else 0 for at, length in enumerate(local)))
            places.append((key, (local, shape, offset, None), tp if axis is None else 0, len(layer)))
        edges = [0, *itertools.accumulate(math.prod(place[0]) for _, place, *_ in places)]
        mine = dp * edges[-1] // dp_size, (dp + 1) * edges[-1] // dp_size
        for (key, place, replica, prepended), start, stop in zip(places, edges, edges[1:], strict=False):
            yield ShardedTensor(key, None, torch.bfloat16, *place, (replica, dp), prepended)
            flat = slice(max(mine[0], start) - start, min(mine[1], stop) - start)
            for state in STATES if flat.start < flat.stop else ():
                name = f"optimizer.state.{state}.{key}"
                yield ShardedTensor(name, None, torch.float32, *place, replica, prepended, flattened_range=flat)


def messages(folder, ranks):
    """What each rank tells the leader before and after writing. Its data file is made too, as one large hole."""
    claims, written, chunks = [], [], 0
    for rank, place in enumerate(itertools.product(range(TP), range(PP), range(ranks // (TP * PP)))):
        mine = claims_of(shards(*place, ranks // (TP * PP)))
        name, position, items = f"__{rank}_0.distcp", 0, []
        for (key, shape, dtype), boxes in mine.items():
            for box in boxes:
                length = box.numel * dtype.itemsize + 1024
                items.append((key, (name, position, length), (shape, dtype, box)))
                position += length
        with open(folder / name, "wb") as file:
            file.truncate(position)
        claims.append(pickle.dumps(mine))
        written.append(pickle.dumps(items))
        chunks += len(items)
    return claims, written, chunks


def _measured(step, *args):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    started = time.process_time()
    step(*args)
    seconds = time.process_time() - started
    return round(seconds, 2), round((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident) / 2**20)


def measured(step, *args):
    """CPU seconds and extra MiB of a step, in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measured, step, *args).result()


def validate(claims):
    check_claims([pickle.loads(message) for message in claims])


def index(written, folder):
    (folder / torch_dist.INDEX).write_bytes(torch_dist.build_index([pickle.loads(message) for message in written])[0])


def seal(folder):
    """The other files of a save. The manifest lists every data file, as a real one does."""
    torch.save({}, folder / COMMON)
    output = Output(locate(folder))
    output.written = {path.name: Digest(path.stat().st_size, 0) for path in folder.glob("*.distcp")}
    output.written[torch_dist.INDEX] = Digest.of((folder / torch_dist.INDEX).read_bytes())
    output.write_marker(MARKER, CheckpointingConfig("torch_dist").encode())
    output.seal({})


def load(folder, wanted):
    """All of one rank's `load` but the reading of tensor data. It leads, so it also checks the index's CRC."""
    with mock.patch("shardbook.dist_checkpointing.reading.fetch"):
        dist_checkpointing.load(wanted, folder, validate_access_integrity=False)


def read_index(folder):
    shards = torch_dist.TorchDistShards(folder, for_tools=True)
    for key in shards.described:
        shards.tensor(key)


def simulate(ranks):
    dp = ranks // (TP * PP)
    wanted = dict(enumerate(shards(TP // 2, PP // 2, dp // 2, dp)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        claims, written, chunks = messages(folder, ranks)
        # A gather pads every message to the longest.
        traffic = [round(max(map(len, sent)) * ranks / 2**20, 1) for sent in (claims, written)]
        steps = {
            "validate": (*measured(validate, claims), traffic[0]),
            "write the index": (*measured(index, written, folder), traffic[1]),
        }
        measured(seal, folder)
        steps |= {
            "plan one rank's load": (*measured(load, folder, wanted), None),
            "read the whole index": (*measured(read_index, locate(folder)), None),
            "inspect": (*measured(inspect, folder), None),
        }
        (folder / MANIFEST).unlink()  # which leaves only the pickle, as when Megatron wrote it
        steps["plan it from the pickle"] = (*measured(load, folder, wanted), None)
        return {"chunks": chunks, "index_mib": round(os.path.getsize(folder / torch_dist.INDEX) / 2**20, 1), **steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16_384], help=f"multiples of {TP * PP}")
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()
    for ranks in arguments.ranks:
        results = simulate(ranks)
        print(f"{ranks:,} simulated ranks, {results['chunks']:,} chunks, an index of {results['index_mib']} MiB")
        for step, (seconds, mebibytes, traffic) in list(results.items())[2:]:
            sent = "" if traffic is None else f", {traffic} MiB sent to the leader"
            each = seconds / results["chunks"] * 1e6
            print(f"  {step:<24}{seconds:7.2f} s, {each:5.1f} us a chunk, {mebibytes} MiB{sent}")
        record(arguments.json, {f"{ranks} simulated ranks": results})


if __name__ == "__main__":
    main()
