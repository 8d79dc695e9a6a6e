"""Megatron-LM's own `pretrain()` on CPU ranks. Importing this module patches the process for good.

The parser, model builder, optimizer, training loop, saving and loading are Megatron's. The GPU and the Adam kernel
are pretended.
"""

import argparse
import contextlib
import functools
import hashlib
import io
import logging
import os
import shlex
import sys
import typing

import cpu
import torch
import torch._dynamo  # the optimizer imports it, and it must see the real torch
import torch.distributed as dist
import typing_extensions

typing.override = typing_extensions.override  # the trainer is written for Python 3.12

from megatron.core import optimizer
from megatron.core.datasets import utils as dataset_utils
from megatron.core.dist_checkpointing.strategies import async_utils, filesystem_async
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import random
from megatron.training import argument_utils, arguments, get_args, initialize, training

CPU_FLAGS = shlex.split("""
    --distributed-backend gloo --tokenizer-type NullTokenizer --num-workers 0
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion --no-persist-layer-norm
    --no-one-logger --eval-iters 0 --eval-interval 1000000 --log-interval 1
""")


def train(flags, spec="local", ids=None):
    """Returns the iteration resumed from, and on the last pipeline stage the losses and the logits of `ids`."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), LOCAL_RANK="0")
    sys.argv = ["pretrain", *CPU_FLAGS, "--transformer-impl", "local" if spec == "local" else "transformer_engine"]
    if any(flag.partition("=")[0] == "--load" for flag in flags):
        sys.argv.append("--exit-on-missing-checkpoint")  # or it would start from random weights
    sys.argv += flags
    if "--save" in flags:
        filesystem_async.get_write_results_queue("fork")  # left to itself, the first save starts an interpreter
    real_setup, real_step, built, losses = training.setup_model_and_optimizer, training.train_step, [], {}

    def setup(*args, **kwargs):
        built.extend(real_setup(*args, **kwargs))
        return built

    def step(*args, **kwargs):
        result = real_step(*args, **kwargs)
        if result[0]:
            losses[get_args().curr_iteration + 1] = float(result[0]["lm loss"])
        return result

    training.setup_model_and_optimizer, training.train_step = setup, step
    sys.stdout.reconfigure(line_buffering=True)  # the server kills a rank once it has answered
    try:
        args = _parse()
        config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
        training.pretrain(config, _datasets, ModelType.encoder_or_decoder, _forward_step)
    except SystemExit as stop:  # Megatron leaves with status 0 when it cannot load a checkpoint
        raise RuntimeError(f"The trainer called sys.exit({stop.code}).") from stop
    return args.iteration, losses, None if ids is None else _logits(built[0], ids)


def _parse():
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return arguments.parse_and_validate_args()
    except SystemExit as stop:
        raise ValueError(complaint.getvalue().strip().rpartition("\n")[2]) from stop


class _Samples:
    """Tokens that count upwards, from a start and in steps drawn from the sample's index."""

    def __init__(self, count, length, vocabulary):
        self.count, self.length, self.vocabulary = count, length, vocabulary

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        start, step = torch.randint(self.vocabulary, (2,), generator=torch.Generator().manual_seed(index))
        return (start + (1 + step % 3) * torch.arange(self.length + 1)) % self.vocabulary


def _datasets(counts, vp_stage=None):
    args = get_args()
    return [_Samples(count, args.seq_length, args.vocab_size) if count else None for count in counts]


_datasets.is_distributed = True  # every rank makes its own batches, so none is broadcast


def _forward(model, ids, **options):
    batch, length = ids.shape
    future = torch.ones(1, 1, length, length).triu(1).bool()
    return model(ids, torch.arange(length).expand(batch, length), future, **options)


def _forward_step(batches, model):
    def loss(per_token):
        total, count = per_token.float().sum(), torch.tensor(per_token.numel(), dtype=torch.int)
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    tokens = next(batches)
    return _forward(model, tokens[:, :-1].contiguous(), labels=tokens[:, 1:].contiguous()), loss


@torch.no_grad()
def _logits(chunks, ids):
    def forward_step(_, model):
        return _forward(model, ids, runtime_gather_output=True), lambda out, **_: out

    args = get_args()
    outputs = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[None] * len(chunks),
        model=[chunk.eval() for chunk in chunks],
        num_microbatches=args.pipeline_model_parallel_size,  # the fewest that every schedule takes
        seq_length=ids.shape[1],
        micro_batch_size=ids.shape[0],
        forward_only=True,
        collect_non_loss_data=True,
    )
    return outputs[0][..., : args.vocab_size].float().clone() if outputs else None


class _Adam(torch.optim.Optimizer):
    """Stands in for Transformer Engine's. With PyTorch's, the distributed optimizer saves but cannot resume."""

    def __init__(self, params, adam_w_mode, capturable, **defaults):
        if not adam_w_mode:
            raise NotImplementedError("Weight decay that is not decoupled")
        super().__init__(params, {"bias_correction": True, **defaults})

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            count = group["step"] = group.get("step", 0) + 1  # kept for the group, not for each weight
            first, second = group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                mean = state.setdefault("exp_avg", torch.zeros_like(weight)).lerp_(weight.grad, 1 - first)
                power = state.setdefault("exp_avg_sq", torch.zeros_like(weight)).lerp_(weight.grad**2, 1 - second)
                move = mean / (1 - first**count) / ((power / (1 - second**count)).sqrt() + group["eps"])
                weight -= group["lr"] * (move + group["weight_decay"] * weight)


def _supply_adam():
    optimizer.Adam, optimizer.USING_PYTORCH_OPTIMIZER = _Adam, False
    vars(optimizer.distrib_optimizer).update(Adam=_Adam, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True)


def _pretend_an_idle_gpu():
    cpu.pretend_device()
    cpu.pretend_type_names()
    answers = dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0)
    answers.update(device_count=1, device_memory_used=0, set_device=None, is_current_stream_capturing=False)
    answers.update(get_device_capability=(9, 0), get_device_properties=argparse.Namespace(major=9, minor=0))
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    training.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
    dataset_utils.compile_helpers = lambda: None

    # Megatron makes dozens of groups, and each gloo group costs threads and sockets.
    gloo_group = functools.cache(functools.partial(dist.new_group, backend="gloo"))
    dist.new_group = lambda ranks=None, **_: gloo_group(ranks and tuple(ranks))


def _use_the_cpu_generator():
    """A CUDA generator's state has 16 bytes, so a digest of the CPU's state stands in for it."""

    def get_state(*args, **kwargs):
        digest = hashlib.blake2b(torch.get_rng_state().numpy().tobytes(), digest_size=16).digest()
        return torch.tensor(list(digest), dtype=torch.uint8)

    def set_state(state, *args, **kwargs):
        if not torch.equal(state, get_state()):  # a resume has just restored the CPU's state, which is the whole
            torch.default_generator.manual_seed(int.from_bytes(bytes(state[:8].tolist())))

    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = get_state
    torch.cuda.set_rng_state = random._set_cuda_rng_state = set_state
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # it notices that the two generators are one
    keep_generator = torch.random.fork_rng(devices=[])  # a new DataLoader draws from it, which would shift dropout
    training.build_train_valid_test_data_iterators = keep_generator(training.build_train_valid_test_data_iterators)


def _save_asynchronously_without_a_gpu():
    caller, writer = async_utils.PersistentAsyncCaller, filesystem_async.FileSystemWriterAsync
    start_worker, to_host = caller._get_process, writer.preload_tensors

    def fork_worker(rank, mp_mode=None, *args, **kwargs):  # a new interpreter would lack these patches
        return start_worker(rank, "fork", *args, **kwargs)

    @functools.wraps(to_host)
    def copy_to_host(*args, **kwargs):  # or training would go on changing what is being written
        buckets = to_host(*args, **kwargs)
        return [(*names, (raw, [(item, data.clone()) for item, data in tensors])) for *names, (raw, tensors) in buckets]

    writer.preload_tensors = staticmethod(copy_to_host)
    caller._get_process = staticmethod(fork_worker)


_pretend_an_idle_gpu()
_use_the_cpu_generator()
_supply_adam()
_save_asynchronously_without_a_gpu()
