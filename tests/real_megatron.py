"""Real megatron-core on CPU ranks, for the interop tests. Use it on trusted files only: it unpickles freely.

Megatron takes seconds to import, so one server for each version lives as long as the tests, and forks ranks per call.
"""

import atexit
import contextlib
import functools
import pkgutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import torch

import shardbook
from peers import peer_python

PEER_CODE = Path(__file__).parent / "megatron_peer"


class PeerError(Exception):
    """A rank raised. The text is ``Type: message``, and the traceback is a note."""


class Loaded(NamedTuple):
    tensors: dict
    common: dict  # this and `objects` are encoded by megatron_peer.tagging.tagged
    objects: dict


class Trained(NamedTuple):
    start: int  # the iteration that the run resumed from
    losses: dict[int, float]  # by iteration, counted from 1
    logits: torch.Tensor | None
    log: str


class Megatron:
    def __init__(self, peer, *modules):
        command = [peer_python(peer), PEER_CODE / "server.py", *modules]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        atexit.register(self._server.communicate)
        self.log = ""  # what the ranks printed during the last call

    def run(self, function, world_size, *args):
        """Call `function(*args)` on each rank of a gloo group, and return the results in rank order.

        The function travels by value. It imports Megatron in its body, and may import `jobs` and `cpu` from
        megatron_peer. It can use neither Shardbook nor `assert`, which pytest rewrites, and returns plain data.
        """
        with _by_value(function):
            call = cloudpickle.dumps((function, args))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "call").write_bytes(call)
            print(world_size, folder, file=self._server.stdin, flush=True)
            if "job done\n" not in self._server.stdout:
                raise RuntimeError("The Megatron server ended; its traceback is on standard error.")
            self.log = "".join(log.read_text(errors="replace") for log in sorted(Path(folder).glob("*.log")))
            return _collect(Path(folder), world_size, self.log)

    def run_with_shardbook(self, function, world_size, *args):
        """As `run`, for a function that also imports Shardbook in its body, as a job that has both would."""
        sys_path = [str(Path(shardbook.__file__).parents[1]), sysconfig.get_path("purelib")]
        with _by_value(function):
            call = cloudpickle.dumps((function, args))
        return self.run(_call_with_path, world_size, sys_path, call)

    def call(self, name, world_size, *args):
        """As `run`, for a function of megatron_peer, named as "module.function". Returns the last rank's result."""
        args = [str(each.absolute()) if isinstance(each, Path) else each for each in args]
        return self.run(_job, world_size, name, *args)[-1]

    def load(self, path):
        """Everything in a checkpoint, as Megatron's own listing and `load` see it."""
        return Loaded(*self.call("jobs.load", 1, Path(path)))

    def logits(self, path, hf_config, input_ids, tp=1, pp=1, ep=1, prefix="", **options):
        """The float32 logits of a real GPTModel, shaped by a Hugging Face config dict, after it loads `path`.

        `options` go to `jobs.build_gpt`.
        """
        options |= {"tp": tp, "pp": pp, "ep": ep}
        return self.call("jobs.logits", tp * pp * ep, Path(path), hf_config, input_ids, prefix, options)


#: One for each peer and list of preloaded modules.
server = functools.cache(Megatron)


def megatron(peer="megatron019", spec="local"):
    """megatron-core 0.19.2, or 0.12.3 for "megatron012". With "te", Transformer Engine has a stand-in."""
    return server(peer, *{"local": ["jobs"], "te": ["engine", "jobs"]}[spec])


def bridge():
    """Megatron-Bridge 0.6.2 on megatron-core 0.19.2, with the stand-in for Transformer Engine."""
    return server("megatron_bridge", "engine", "bridge")


def gpt_logits(path, hf_config, input_ids, spec="local", tp=1, ep=1, peer="megatron019", **options):
    """`Megatron.logits` under the "local" layer spec, or Transformer Engine's, "te"."""
    return megatron(peer, spec).logits(path, hf_config, input_ids, tp=tp, ep=ep, spec=spec, **options)


def trainer(spec="local"):
    """The server that runs Megatron-LM 0.19.2's trainer."""
    return server("megatron019", *{"local": ["trainer"], "te": ["engine", "trainer"]}[spec])


def train(arguments, ranks=1, spec="local", ids=None):
    """Run Megatron-LM's `pretrain()` with these flags, on data that depends only on a sample's index.

    `ids` asks for the final model's float32 logits; with --skip-train they judge a checkpoint as it was loaded.
    A run that ends early raises PeerError, and so does a --load that finds no checkpoint.
    """
    peer = trainer(spec)
    return Trained(*peer.call("trainer.train", ranks, list(map(str, arguments)), spec, ids), peer.log)


@contextlib.contextmanager
def _by_value(function):
    module = sys.modules[function.__module__]
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _call_with_path(sys_path, call):
    sys.path += sys_path  # last, so that the peer's own packages win
    function, args = cloudpickle.loads(call)
    return function(*args)


def _job(name, *args):
    return pkgutil.resolve_name(name)(*args)


def _collect(folder, world_size, log):
    for file in sorted(folder.glob("*.error")):
        kind, message, traceback = torch.load(file, weights_only=False)
        error = PeerError(f"{kind}: {message}")
        error.add_note(f"On rank {file.stem}:\n{traceback}")
        raise error
    results = [folder / f"{rank}.result" for rank in range(world_size)]
    if not all(map(Path.exists, results)):
        raise RuntimeError(f"A rank died or hung:\n{log}")
    return [torch.load(file, weights_only=False) for file in results]
