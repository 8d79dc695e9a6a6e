"""Random saves, conversions, prunes and kills, in folders that also hold a user's files and links.

The test keeps its own account of which files are whose. SHARDBOOK_THOROUGH=1 runs 10,000 steps.
"""

import collections
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from safetensors.torch import save_file

import shardbook
from damage import THOROUGH, killed_at, put
from shardbook import CheckpointError, dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor

STEPS = [f"run/step_{step}" for step in range(1, 5)]
FOLDERS = [*STEPS, *STEPS, "run/step_1/export", "project", "project/model"]
folders = st.sampled_from(FOLDERS)
USERS_FILES = ["notes.txt", "train.py", ".git/HEAD", "logs/1.0", "w/notes.txt", "data/shard_0.pt", "dataloader.pt"]
USERS_FILES += ["config.json", "metadata.json", "model_config.yaml", "train.bin"]
kills = st.one_of(st.none(), st.integers(0, 32))
HIDDEN = re.compile(r".*\.staging(/|$)|(.*/)?\.shardbook-(lock|journal)$")
counts = collections.Counter()


class Known(NamedTuple):
    version: int
    files: frozenset[str]
    is_resumable: bool


def contents():
    """Every file's bytes and mode, and every link's target."""
    found = {}
    for root, subfolders, files in os.walk("."):
        for path in (Path(root, name) for name in (*subfolders, *files)):
            if not HIDDEN.match(str(path)) and (path.is_symlink() or path.is_file()):
                found[str(path)] = os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)
    return found


def version_at(path):
    try:
        tensors = shardbook.open(path).tensors
    except CheckpointError:
        return None
    (version,) = {value for tensor in tensors.values() for value in tensor.read().tolist()}
    return int(version)


def run(work, kill):
    """Whether `work` ran to its end without a refusal."""

    def attempt():
        with contextlib.suppress(CheckpointError):
            work()
            return True
        return False

    if kill is None:
        counts["done" if (done := attempt()) else "refused"] += 1
        return done
    counts["killed" if killed_at(kill, attempt) else "outran the kill"] += 1
    return False


class Folders(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = tempfile.mkdtemp(dir=os.environ["TEST_ROOT"])
        os.chdir(self.root)
        os.mkdir("run")
        self.known, self.versions = {}, 0

    def teardown(self):
        os.chdir("/")
        shutil.rmtree(self.root)

    @initialize(steps=st.sets(st.sampled_from(STEPS)))
    def start(self, steps):
        for target in sorted(steps):
            self.save(target, "torch_dist", False, False, None)

    @rule(folder=folders, name=st.sampled_from(USERS_FILES))
    def add_a_file(self, folder, name):
        counts["steps"] += 1
        if not os.path.lexists(Path(folder, name)):
            put(Path(folder, name), '{"mine": true}')

    @rule(link=st.sampled_from(["run/best", "project/current", "run/step_2/base"]), folder=folders)
    def add_a_link(self, link, folder):
        counts["steps"] += 1
        if not os.path.lexists(link):
            Path(link).parent.mkdir(exist_ok=True)
            os.symlink(os.path.relpath(folder, Path(link).parent), link)

    @rule(folder=folders)
    def save_as_transformers_does(self, folder):
        counts["steps"] += 1
        files = {f"{folder}/{name}" for name in ("config.json", "model.safetensors", "generation_config.json")}
        if folder not in self.known and not any(map(os.path.lexists, files)):
            self.versions += 1
            for file in files:
                put(Path(file), '{"model_type": "toy"}')
            save_file({"w": torch.full((2,), float(self.versions))}, f"{folder}/model.safetensors")
            self.known[folder] = Known(self.versions, frozenset(files), False)

    @rule(
        folder=folders,
        backend=st.sampled_from(["torch_dist", "zarr"]),
        overwrite=st.booleans(),
        in_background=st.booleans(),
        kill=kills,
    )
    def save(self, folder, backend, overwrite, in_background, kill):
        self.versions += 1
        values = torch.full((2,), float(self.versions))
        state = {key: ShardedTensor.from_rank_offsets(key, values) for key in ("w", "optimizer.state.exp_avg.w")}

        def work():
            options = {"overwrite": overwrite, "async_sharded_save": in_background}
            if request := dist_checkpointing.save(state, folder, (backend, 1), **options):
                request.execute_sync()

        self.check_write(work, kill, folder, overwrite, self.versions, is_resumable=True)

    @precondition(lambda self: self.known)
    @rule(
        data=st.data(),
        target_name=st.sampled_from([*FOLDERS, "run/best", "project/copy.safetensors", "run/step_3.safetensors"]),
        to=st.sampled_from(["torch_dist", "zarr", "hf"]),
        overwrite=st.booleans(),
        kill=kills,
    )
    def convert(self, data, target_name, to, overwrite, kill):
        source = data.draw(st.sampled_from(sorted(self.known)))
        known, target = self.known[source], os.path.relpath(os.path.realpath(target_name))
        if target.endswith(".safetensors"):
            to = "safetensors"
        config = Path(os.environ["TEST_ROOT"], "config.json") if to == "hf" else None
        before = {name: content for name, content in contents().items() if name in known.files}

        def work():
            shardbook.convert(source, target_name, to=to, overwrite=overwrite, config=config)

        self.check_write(work, kill, target, overwrite, known.version, known.is_resumable and to != "hf")
        assert before.items() <= contents().items(), "an input changed"

    def check_write(self, work, kill, target, overwrite, version, is_resumable):
        counts["steps"] += 1
        old, before = self.known.get(target), contents()
        replaceable = old.files if old and overwrite else frozenset()
        done = run(work, kill)
        spared = {name: content for name, content in before.items() if name not in replaceable}
        assert spared.items() <= contents().items(), "something was touched that was not to be replaced"
        found = version_at(target)
        assert found == version if done else found in (version, old and old.version)
        after = contents()
        assert spared.items() <= after.items()
        if after != before:
            files = {target}
            if os.path.isdir(target):
                listed = json.loads(Path(target, "shardbook.json").read_text())["files"]
                files = {f"{target}/{name}" for name in ("shardbook.json", *listed)}
            assert found == version and after.keys() - spared.keys() == files, "the new files are not just its own"
            self.known[target] = Known(version, frozenset(files), is_resumable)
            counts["replaced" if old else "created"] += 1
        self.check_all()

    @rule(keep=st.integers(1, 2), kill=kills)
    def prune(self, keep, kill):
        counts["steps"] += 1
        before, resumable = contents(), self.resumable_steps()
        links = [name for name in before if name.startswith("run/") and os.path.islink(name)]
        linked = [os.path.relpath(os.path.realpath(name)) for name in links]
        may_go = [step for step in resumable[:-keep] if not any(f"{each}/".startswith(f"{step}/") for each in linked)]
        removable = {name for step in may_go for name in self.known[step].files}
        spared = {name: content for name, content in before.items() if name not in removable}
        run(lambda: shardbook.prune("run", keep), kill)
        assert spared.items() <= contents().items(), "something was touched that was not to be pruned"
        for step in may_go:
            if version_at(step) is None:
                assert not any(map(os.path.lexists, self.known.pop(step).files)), "half a checkpoint is left"
                counts["pruned"] += 1
        assert contents().keys() <= before.keys()
        self.check_all()

    def resumable_steps(self):
        return [step for step in STEPS if step in self.known and self.known[step].is_resumable]

    def check_all(self):
        assert {path: version_at(path) for path in self.known} == {path: k.version for path, k in self.known.items()}
        if resumable := self.resumable_steps():
            found = shardbook.latest("run")
            assert found.step >= int(resumable[-1][-1]), str(found)
            assert self.known[found.path].is_resumable or found.path.endswith(".safetensors")


def explore(root, steps):
    os.environ["TEST_ROOT"] = str(root)
    warnings.simplefilter("ignore")
    put(root / "config.json", '{"model_type": "toy"}')
    options = settings(
        max_examples=4,
        stateful_step_count=30,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    for number in range(steps):
        if counts["steps"] < steps:
            run_state_machine_as_test(seed(number)(lambda: Folders()), settings=options)
    return dict(counts)


@pytest.mark.timeout(3600 if THOROUGH else 900)
def test_nothing_is_lost_in_random_folders(tmp_path):
    # In a process of its own, since each kill forks it.
    command = [sys.executable, __file__, tmp_path, "10000" if THOROUGH else "250"]
    path = os.pathsep.join(sys.path)
    done = json.loads(subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=PIPE, check=True).stdout)
    print(done)
    assert all(done.get(outcome) for outcome in ("created", "replaced", "pruned", "killed", "refused"))


if __name__ == "__main__":
    print(json.dumps(explore(Path(sys.argv[1]), int(sys.argv[2]))))
