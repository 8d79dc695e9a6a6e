"""Damaged input of any format is refused with a CheckpointError: no other exception, hang, crash or huge allocation."""

import argparse
import gzip
import json
import os
import random
import re
import resource
import shutil
import signal
import struct
import traceback
import warnings
import zlib

import psutil
import pytest
import safetensors.torch
import torch

import shardbook
from corpus import case, cases
from damage import THOROUGH, WRITTEN_FORMATS, copy, files_of, stored, weights, write
from shardbook import CheckpointError, dist_checkpointing

ROUNDS = int(os.environ.get("SHARDBOOK_FUZZ_ROUNDS", 300 if THOROUGH else 3))
SEED = os.environ.get("SHARDBOOK_FUZZ_SEED", "0")
CPU_SECONDS, SPARE_MEMORY = 10, 1 << 30
GPT = stored(case("nemo", "gpt_sharded_torch_dist"))
ODD_VALUES = [
    "null",
    "-1",
    "0",
    "1",
    "3",
    "1e999",
    "0.5",
    "99999999999",
    "true",
    '""',
    '"../x"',
    '"x"',
    "[]",
    "{}",
    "[[1]]",
]


def garbled(data, chance):
    """`data` at the same length, with a few bytes changed."""
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 8))):
        # Headers and directories lie at the two ends.
        at = chance.choice((chance.randrange(len(data)), chance.randrange(600), -1 - chance.randrange(600))) % len(data)
        new = chance.choice((bytes([data[at] ^ 1 << chance.randrange(8)]), chance.randbytes(1), b"\xff" * 4, bytes(4)))
        data[at : at + len(new)] = new[: len(data) - at]
    return bytes(data)


def with_garbled_pickle(data, chance):
    """Change the pickle in a torch.save archive and mend its CRC, so that the parser behind the check is reached."""
    header = chance.choice(list(re.finditer(rb"PK\x03\x04.{26}[^\0]{1,200}?/data\.pkl", data, re.DOTALL)))
    start = header.end() + struct.unpack_from("<H", data, header.start() + 28)[0]
    old = data[start : data.index(b"PK\x07\x08", start)]
    new = garbled(old, chance)
    if chance.random() < 0.5 and (numbers := [match.end() for match in re.finditer(rb"[KM]", old[:-1])]):
        at = chance.choice(numbers)
        new = old[:at] + bytes([chance.choice((0, 1, 3, 255))]) + old[at + 1 :]
    mended = data.replace(struct.pack("<I", zlib.crc32(old)), struct.pack("<I", zlib.crc32(new)))
    return mended[:start] + new + mended[start + len(old) :]


def with_odd_value(text, chance):
    """Well-formed JSON or YAML, with one value of the wrong size or type."""
    value = chance.choice(list(re.finditer(rb'(?<=[:,\[]) ?("[^"]*"(?!:)|[-\w.]+)', text)))
    return text[: value.start()] + b" " + chance.choice(ODD_VALUES).encode() + text[value.end() :]


def mutated(file, chance):
    """The new content of `file`, or None to delete it."""
    data, draw = file.read_bytes(), chance.random()
    if draw < 0.05:
        return None
    if draw < 0.2:
        return data[
            : chance.choice((0, 1, 8, chance.randrange(len(data)), max(0, len(data) - chance.randrange(1, 99))))
        ]
    if draw < 0.25:
        at = chance.randrange(len(data))
        return data[:at] + data[chance.randrange(len(data)) :]
    if draw < 0.8 and b"/data.pkl" in data and b"PK\x07\x08" in data:
        return with_garbled_pickle(data, chance)
    if draw < 0.8 and file.name.endswith((".json", ".yaml", ".zarray")) and b":" in data:
        return with_odd_value(data, chance)
    if draw < 0.8 and data[8:10] == b'{"':
        end = 8 + int.from_bytes(data[:8], "little")
        header = with_odd_value(data[8:end], chance)
        return len(header).to_bytes(8, "little") + header + data[end:]
    return garbled(data, chance)


def use(path, original, scratch, chance):
    """Things that people do with a checkpoint."""

    def read_all():
        checkpoint = shardbook.open(path)
        return [tensor.read() for tensor in checkpoint.tensors.values()], dict(checkpoint.objects)

    yield lambda: str(shardbook.verify(path))
    yield lambda: str(shardbook.inspect(path))
    yield chance.choice(
        (
            read_all,
            lambda: str(shardbook.diff(path, original)),
            lambda: shardbook.latest(path.parent),
            lambda: shardbook.convert(path, scratch, to=chance.choice(WRITTEN_FORMATS)),
            lambda: shardbook.convert(path, scratch, to="hf"),
            lambda: shardbook.average([original, path], scratch),
            lambda: dist_checkpointing.load_plain_tensors(path),
        )
    )


class TooSlow(BaseException):
    pass


def failure_of(action):
    def give_up(*_):
        raise TooSlow

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        action()
    except CheckpointError as error:
        # Without the cap, this one would have taken the memory.
        return traceback.format_exc() if isinstance(error.__cause__, MemoryError) else None
    except (Exception, TooSlow):
        return traceback.format_exc(-6)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def fuzz(name, original, folder):
    """Runs in a process of its own, so that a crash is a failure and the caps bind nobody else."""
    warnings.simplefilter("ignore")
    original = original(folder / "original") if callable(original) else original
    path, failures = copy(original, folder / "run"), {}
    # Our manifest would stop most changes before a parser saw them.
    files = [file for file in files_of(path) if file.stat().st_size and file.suffix != ".py"]
    files = [file for file in files if file.name != "shardbook.json" or len(name) % 2 or file.unlink()]
    weight = [1 if re.fullmatch(r"[\d.]+|shard_.*", file.name) else 8 for file in files]
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_MEMORY, resource.RLIM_INFINITY))
    for number in range(ROUNDS):
        chance = random.Random(f"{SEED} {name} {number}")
        file = chance.choices(files, weight)[0]
        before, after = file.read_bytes(), mutated(file, chance)
        file.unlink() if after is None else file.write_bytes(after)
        for action in use(path, original, folder / "out" / "new", chance):
            if (failure := failure_of(action)) and failure.splitlines()[-1] not in failures:
                kept = copy(path, folder / f"failure-{number}-{len(failures)}")
                failures[failure.splitlines()[-1]] = f"{kept} ({file.name} was changed)\n{failure}"
        shutil.rmtree(folder / "out", ignore_errors=True)
        file.write_bytes(before)
    return list(failures.values())


def made_by(save):
    def make(path):
        save(path)
        return path

    return make


def megatron_lm_ranks(path):
    for rank in range(2):
        (path / "iter_0000001" / f"mp_rank_0{rank}").mkdir(parents=True)
        model = {"embedding.word_embeddings.weight": torch.ones(4, 2), "decoder.final_layernorm.weight": torch.ones(2)}
        args = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=1, num_layers=1)
        state = {"model": model, "args": args, "iteration": 1, "checkpoint_version": 3.0}
        torch.save(state, path / "iter_0000001" / f"mp_rank_0{rank}" / "model_optim_rng.pt")
    (path / "latest_checkpointed_iteration.txt").write_text("1")


def per_rank_nemo(path):
    shardbook.convert(GPT, path.with_name("packed"), to="nemo", tp=2, pp=2)
    shutil.unpack_archive(path.with_name("packed"), path, "tar")


def indexed_hf(path):
    shardbook.convert(GPT, path, to="hf", max_shard_size=4000)
    assert json.loads((path / "model.safetensors.index.json").read_text())


SOURCES = {
    **{
        folder.name: stored(folder)
        for family in ("megatron", "nemo", "deepspeed")
        for folder in cases(family)
        if "_run" not in folder.name
    },
    **{f"our_{each}": lambda path, each=each: write(path, weights(), each) for each in WRITTEN_FORMATS},
    "safetensors": made_by(lambda path: safetensors.torch.save_file(weights(), path)),
    "torch": made_by(lambda path: torch.save({"model": weights(), "step": 3}, path)),
    "old_torch": made_by(lambda path: torch.save(weights(), path, _use_new_zipfile_serialization=False)),
    "gzip_nemo": made_by(lambda path: path.write_bytes(gzip.compress(GPT.read_bytes(), mtime=0))),
    "megatron_lm": made_by(megatron_lm_ranks),
    "per_rank_nemo": made_by(per_rank_nemo),
    "indexed_hf": made_by(indexed_hf),
}


@pytest.mark.parametrize("names", [[name] for name in SOURCES] if ROUNDS > 20 else [list(SOURCES)], ids=lambda n: n[-1])
def test_damaged_input_raises_only_checkpoint_error(tmp_path, names):
    def fuzz_all():
        for name in names:
            (tmp_path / name).mkdir()
        return [failure for name in names for failure in fuzz(name, SOURCES[name], tmp_path / name)]

    (failures,) = shardbook.launch(fuzz_all, 1, timeout=850)
    assert not failures, "\n\n".join(failures)
