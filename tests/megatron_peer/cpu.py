"""The changes under which megatron-core 0.12 and 0.19 run without a GPU. None touches what is saved or loaded."""

import contextlib
import functools
import importlib.metadata
import os
import sys
import types
import warnings

import numpy
import torch

VERSION = tuple(int(part) for part in importlib.metadata.version("megatron-core").split(".")[:2])


def prepare():
    """Call this before importing Megatron. It is enough for dist_checkpointing."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    warnings.filterwarnings("ignore")
    torch.cuda.synchronize = lambda *args, **kwargs: None
    torch.cuda.current_device = lambda: "cpu"
    if VERSION < (0, 14):
        _bridge_to_newer_libraries()
    else:
        # One MoE kernel module imports triton unconditionally; checkpoints never call it.
        name = "megatron.core.transformer.moe.ops.paged_stash"
        stub = sys.modules[name] = types.ModuleType(name)
        stub.GLOBAL_BLOCK_SIZE = stub.GLOBAL_MAX_BLOCKS = 1024
        stub.paged_stash_copy_kernel = stub.paged_stash_pop_kernel = None


def _bridge_to_newer_libraries():
    import torch.distributed.checkpoint.filesystem as filesystem

    numpy.product = numpy.prod  # removed in numpy 2
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    real = filesystem._write_item

    def write_item(*args, **kwargs):  # torch's private item writer has gained two arguments
        if len(args) == 4:
            args = (filesystem._StorageWriterTransforms(), *args)
        if len(args) == 5:
            kwargs.setdefault("serialization_format", filesystem.SerializationFormat.TORCH_SAVE)
        return real(*args, **kwargs)

    filesystem._write_item = write_item


def prepare_model():
    """What a GPTModel needs besides, when nobody has seeded Megatron's random generators."""
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    pretend_device()
    CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()


def pretend_device():
    """Megatron allocates on "cuda" by name, and makes streams."""

    def on_cpu(value):
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    def redirect(real):
        @functools.wraps(real)
        def call(*args, pin_memory=False, **options):
            return real(*map(on_cpu, args), **{name: on_cpu(value) for name, value in options.items()})

        return call

    with torch.device("cpu"):  # torch lists its factories on first use, and must list the real ones
        torch.empty(0)
    factories = "arange as_tensor empty empty_like full ones ones_like rand randn tensor zeros zeros_like"
    for name in factories.split():
        setattr(torch, name, redirect(getattr(torch, name)))
    torch.Tensor.to = redirect(torch.Tensor.to)
    torch.cuda.stream = lambda *args, **kwargs: contextlib.nullcontext()
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = _Stream
    torch.Tensor.record_stream = lambda self, stream: None

    def all_to_all(out, sent, output_split_sizes=None, input_split_sizes=None, **options):
        # Megatron makes arrays of these sizes only when it copies them from a GPU.
        sizes = (None if each is None else list(map(int, each)) for each in (output_split_sizes, input_split_sizes))
        return exchange(out, sent, *sizes, **options)

    exchange, torch.distributed.all_to_all_single = torch.distributed.all_to_all_single, all_to_all


class _Stream:
    """Also its own event. On a CPU there is nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, *args):
        return self

    record = record_event = synchronize = wait = wait_event = wait_stream


def prepare_optimizer():
    """What a DistributedOptimizer needs besides `prepare_model`: it checks type names."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    # Without Transformer Engine or Apex, 0.19.2 falls back on torch's Adam, whose state has a tensor named `step`. It
    # then fails on its own checkpoints with KeyError('step'), having restored the step from the param groups already.
    set_state = DistributedOptimizer._set_main_param_and_optimizer_states
    DistributedOptimizer._set_main_param_and_optimizer_states = lambda self, parameter, tensors: set_state(
        self, parameter, {"step": None, **tensors}
    )
    pretend_type_names()


def pretend_type_names():
    real_type = torch.Tensor.type

    def cuda_type(self, *args, **kwargs):
        found = real_type(self, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    torch.Tensor.type = cuda_type
