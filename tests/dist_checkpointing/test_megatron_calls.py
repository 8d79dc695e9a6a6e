"""What Megatron's trainers pass: their wrappers, keywords and argument order. tests/interop uses the real classes."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import hashlib
import io
import json
import pathlib
import pickle
import random
import re
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf

import shardbook
from shardbook import CheckpointError
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map, make_sharded_optimizer_tensor
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
from shardbook.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)
from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
from shardbook.dist_checkpointing.utils import add_prefix_for_sharding
from shardbook.errors import CheckpointWarning, DamagedCheckpointError

#: The fields of the class in megatron-core 0.8.0, 0.12.3, 0.19.2 and 0.21.0.
FIELDS = [
    *("key", "data", "dtype", "local_shape", "global_shape", "global_offset", "axis_fragmentations", "replica_id"),
    *("prepend_axis_num", "allow_shape_mismatch", "flattened_range"),
]
TheirTensor = dataclasses.make_dataclass("ShardedTensor", FIELDS)


def whole(key, *values, **options):
    return dc.ShardedTensor.from_rank_offsets(key, torch.tensor(values), **options)


def theirs(kind=TheirTensor, *more):
    return kind("w", torch.arange(3.0), torch.float32, (3,), (3,), (0,), (1,), 0, 0, False, None, *more)


def their_strategy(name, **attributes):
    return type(name, (), {"__module__": "megatron.core.dist_checkpointing.strategies.torch", **attributes})()


def test_the_helpers_take_their_wrappers(tmp_path):
    state = {"w": theirs()}
    add_prefix_for_sharding(state, "model.")
    (weight,) = get_param_id_to_sharded_param_map(state, [state["w"].data]).values()
    state["moment"] = make_sharded_optimizer_tensor(weight, torch.ones(3, dtype=torch.float64), "moment")
    dc.save(state, tmp_path)
    saved = {key: tensor.read().tolist() for key, tensor in shardbook.open(tmp_path).tensors.items()}
    assert saved == {"model.w": [0, 1, 2], "moment.model.w": [1, 1, 1]}


def holding(holder):
    holder.w = theirs()
    return holder


LOOKALIKES = {
    "also has stride": lambda: theirs(dataclasses.make_dataclass("Strided", ["stride"], bases=(TheirTensor,)), 2),
    "lacks": lambda: dataclasses.make_dataclass("ShardedTensor", ["key"])("w"),
    "Piece, which looks like a shard": lambda: theirs(dataclasses.make_dataclass("Piece", FIELDS)),
    "Named, which looks like a shard": lambda: theirs(collections.namedtuple("Named", FIELDS)),
    "Custom, which looks like a shard": lambda: type("Custom", (type("ShardedBase", (), {}),), {})(),
    "Namespace, which looks like a shard": lambda: types.SimpleNamespace(build_fn=None, merge_fn=None),
    r"tuple of shards.*'x\.1\.w'": lambda: (1, {"w": theirs()}),
    r"Namespace of shards.*'x\.w'": lambda: argparse.Namespace(w=whole("w", 1)),
    "Slotted of shards": lambda: dataclasses.make_dataclass("Slotted", ["w"], slots=True)(theirs()),
    "UserDict of shards": lambda: collections.UserDict(w=theirs()),
    "Module of shards": lambda: holding(torch.nn.Module()),
    "WithSlots of shards": lambda: holding(type("WithSlots", (), {"__slots__": ("w",)})()),
    "ndarray of shards": lambda: np.array([theirs()], dtype=object),
    "not bare tensors": lambda: dc.ShardedTensorFactory("w", torch.ones(2), lambda _, data, *__: [data], torch.cat),
}


@pytest.mark.parametrize(("message", "make"), LOOKALIKES.items())
def test_what_looks_like_a_shard_is_never_common_state(tmp_path, message, make):
    dc.save({"w": theirs()}, tmp_path / "good")
    with pytest.raises(CheckpointError, match=message):
        dc.save({"x": make()}, tmp_path / "bad")
    with pytest.raises(CheckpointError, match=message):
        dc.load({"x": make()}, tmp_path / "good")


def test_pytorch_s_sharded_tensor_is_refused(tmp_path):
    def save():
        from torch.distributed._shard import sharded_tensor, sharding_spec

        tensor = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 4)
        dc.save({"w": tensor}, tmp_path)

    with pytest.raises(CheckpointError, match="looks like a shard"):
        shardbook.launch(save, 1)


@pytest.mark.parametrize(("function", "rest"), [(dc.save, (False, True)), (dc.save, (True,)), (dc.load, (False,))])
def test_the_newer_positional_order_is_refused(tmp_path, function, rest):
    with pytest.raises(CheckpointError, match=r"fourth argument .* by keyword"):
        function({"w": whole("w", 1)}, tmp_path / "new", None, *rest)
    assert not (tmp_path / "new").exists()


def test_a_request_in_the_newer_order_is_refused():
    with pytest.raises(CheckpointError, match="async_fn_kwargs"):
        AsyncRequest(print, (), [], {"end": ""}).execute_sync()


@pytest.mark.parametrize("in_background", [False, True])
def test_the_calls_of_megatron_lm(tmp_path, in_background):
    saver = TorchDistSaveShardedStrategy(cpu_shm_mode=False)
    saver.use_cached_ckpt_structure, saver.thread_count, saver.cached_global_metadata = True, 1, None
    request = dc.save(
        {"w": theirs()},
        tmp_path,
        FullyParallelSaveStrategyWrapper(saver, None, True),
        async_sharded_save=in_background,
        validate_access_integrity=True,
        preprocess_common_before_consistancy_check=lambda common: common.clear(),
        content_metadata={"version": 1, "dp_cp_group": threading.Lock()},
        async_strategy="nvrx",
        verify_integrity=True,
    )
    if in_background:
        AsyncCallsQueue.warmup_persistent_caller(0, cpu_priority=10, io_priority=3, mp_mode="spawn")
        queue = AsyncCallsQueue(persistent=True)
        queue.schedule_async_request(request)
        assert queue.maybe_finalize_async_calls(True, no_dist=False) == [0]
    assert dc.load_content_metadata(tmp_path) == {"version": 1}
    names = [".metadata", "__0_0.distcp", "common.pt", "metadata.json"]
    digests = {name: hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in names}
    assert json.loads((tmp_path / "integrity.json").read_text()) == {"algorithm": "sha256", "files": digests}

    loader = TorchDistLoadShardedStrategy(cache_metadata=True, stream_ckpt_dequant=False)
    strict = enum.Enum("StrictHandling", {"RETURN_ALL": "return_all"}).RETURN_ALL
    loaded, _, unexpected = dc.load(
        {"w": whole("w", 0, 0, 0), "new": whole("new", 0)},
        tmp_path,
        FullyParallelLoadStrategyWrapper(loader, None, exchange_algo="broadcast"),
        validate_access_integrity=True,
        strict=strict,
        verify_integrity=True,
    )
    assert (loaded["w"].tolist(), unexpected) == ([0, 1, 2], {"new"})


def test_an_index_that_fails_its_digest_is_refused(tmp_path):
    dc.save({"w": whole("weight", 1)}, tmp_path, verify_integrity=True)
    (tmp_path / "shardbook.json").unlink()  # as in a checkpoint of Megatron's
    index = tmp_path / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"weight", b"weighs"))
    with pytest.raises(DamagedCheckpointError, match="SHA-256"):
        dc.load({}, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"async_strategy": "fork"}, "not one of mcore, nvrx"),
        (
            {"sharded_strategy": their_strategy("TorchDistSaveShardedStrategy", separation_hint="opt")},
            "separation_hint",
        ),
        ({"sharded_strategy": type("Mine", (type(their_strategy("TorchDistSaveShardedStrategy")),), {})()}, "Mine"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, options, message):
    with pytest.raises(CheckpointError, match=message):
        dc.save({"w": theirs()}, tmp_path, **options)


def test_our_wrapper_may_wrap_their_strategy(tmp_path):
    dc.save({"w": theirs()}, tmp_path)
    strategy = FullyParallelLoadStrategyWrapper(their_strategy("TorchDistLoadShardedStrategy"))
    assert dc.load({"w": whole("w", 0, 0, 0)}, tmp_path, strategy)["w"].tolist() == [0, 1, 2]


def test_a_request_sent_to_a_worker_process_is_written_when_finalized(tmp_path):
    request = dc.save({"w": theirs()}, tmp_path / "new", async_sharded_save=True)
    pickle.loads(pickle.dumps(request.async_fn))(*request.async_fn_args)
    with pytest.warns(CheckpointWarning, match="Training waited"):
        for finalize in request.finalize_fns:
            finalize()
    assert shardbook.open(tmp_path / "new").tensors["w"].read().tolist() == [0, 1, 2]


def test_aborting_neither_waits_nor_finalizes():
    queue, release, finalized = AsyncCallsQueue(), threading.Event(), []
    queue.schedule_async_request(AsyncRequest(release.wait, (20,), [lambda: finalized.append(1)]))
    queue.close(abort=True)
    release.set()
    queue.close()
    assert (queue.get_num_unfinalized_calls(), finalized) == (0, [])


def test_some_ranks_can_finalize_and_load_without_the_others(tmp_path):
    dc.save({"w": theirs()}, tmp_path)

    def job():
        group, queue = dist.new_group([1, 2]), AsyncCallsQueue()
        if dist.get_rank() == 0:
            queue.schedule_async_request(AsyncRequest(None, (), []))
            result = queue.maybe_finalize_async_calls(blocking=True, no_dist=True)
        else:
            state = {"w": whole("w", 0, 0, 0, replica_id=dist.get_rank() - 1)}
            strategy = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy())
            result = dc.load(state, tmp_path, strategy, strict="raise_all", process_group=group)["w"].tolist()
        dist.barrier()
        return result

    assert shardbook.launch(job, 3) == [[0], [0, 1, 2], [0, 1, 2]]


def test_common_state_that_differs_between_ranks_is_named(tmp_path):
    def told(name, state, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dc.save(state, tmp_path / name, **options)
        return [str(each.message).split(": ")[1].split(". Wrap")[0] for each in caught]

    def job():
        rank = dist.get_rank()
        same = {
            "nan": torch.tensor([torch.nan]),
            "transposed": torch.eye(3).t() if rank else torch.eye(3),
            "set": {8, 0} if rank else {0, 8},
            "function": torch.nn.functional.silu,
            "object": object(),
        } | ({} if rank else {"first_only": 1})
        differing = {
            "model": {"bias": torch.ones(5000).index_fill(0, torch.tensor(2500), rank == 2)},
            "array": (np.arange(2000) * (rank != 1), "same"),
            "args": argparse.Namespace(lr=0.1, rank=rank),
        } | ({"last_only": 1} if rank == 2 else {})

        def only_model(common):
            return {"model": common.pop("model")}

        return (
            told("same", same),
            told("differing", same | differing),
            told("some", differing, preprocess_common_before_consistancy_check=only_model),
            told("unchecked", differing, validate_access_integrity=False),
        )

    every = "'args.rank' on rank 1, 'array.0' on rank 1, 'last_only' on rank 2, 'model.bias' on rank 2"
    assert shardbook.launch(job, 3) == [([], [every], ["'model.bias' on rank 2"], [])] * 3
    assert set(dc.load_common_state_dict(tmp_path / "some")) == {"model", "array", "args"}


def test_objects_are_compared_by_what_would_be_saved(tmp_path):
    def job():
        rank, shared, config = dist.get_rank(), {"t": torch.ones(2)}, OmegaConf.create({"a": {"b": 1}})
        if rank == 0:
            OmegaConf.to_yaml(config)  # which fills its caches
        layer = torch.nn.Linear(1, 1)
        torch.nn.utils.vector_to_parameters(torch.tensor([1.0, rank]), layer.parameters())
        state = {
            "config": config,
            "aliased": {"a": shared, "b": shared if rank else dict(shared)},
            "hidden_by_an_alias": {"a": shared if rank else {"t": torch.zeros(2)}, "b": shared},
            "generators": [random.Random(rank), np.random.default_rng(rank), np.random.default_rng(0)],
            "layer": layer,
        }
        with pytest.warns(CheckpointWarning) as caught:
            dc.save(state, tmp_path)
        return str(caught[0].message).split("'")[2::2]

    assert shardbook.launch(job, 2)[0] == ["generators.0", "generators.1", "hidden_by_an_alias.a.t", "layer"]


def test_a_warning_that_is_an_error_on_one_rank_stops_all(tmp_path):
    def job():
        warnings.simplefilter("ignore" if dist.get_rank() else "error")
        strategy = FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy(), dist.new_group([0, 1]))
        with pytest.raises(CheckpointError, match="differs between ranks"):
            dc.save({"rank": dist.get_rank()}, tmp_path / "c", strategy)
        first_only = dist.new_group([0])
        if dist.get_rank():
            with pytest.raises(CheckpointError, match="not in the process group"):
                dc.load({}, tmp_path, process_group=first_only)

    shardbook.launch(job, 2, timeout=60)


def test_a_setting_named_like_a_shards_method_is_common_state(tmp_path):
    dc.save({"args": argparse.Namespace(local_shards=4)}, tmp_path)
    assert dc.load_common_state_dict(tmp_path)["args"].local_shards == 4


@pytest.mark.parametrize("container", [list, dict])
def test_plain_values_that_a_factory_builds_are_saved(tmp_path, container):
    def factory(scale, *values):
        built = {"scale": scale, "t": whole("w", *values)}
        return dc.ShardedTensorFactory("w", None, lambda *_: built if container is dict else [*built.values()], list_of)

    def list_of(loaded):
        scale, tensor = loaded.values() if container is dict else loaded
        return [scale, tensor.tolist()]

    dc.save({"outer": [factory(28.0, 1, 2), "plain"]}, tmp_path)
    assert dc.load({"outer": [factory(0.0, 0, 0), ""]}, tmp_path) == {"outer": [[28.0, [1, 2]], "plain"]}


def test_each_kind_of_value_in_a_trainers_arguments_is_compared(tmp_path):
    def job():
        kinds = {
            "dtype": (torch.bfloat16, torch.float32),
            "device": (torch.device("cpu"), torch.device("meta")),
            "size": (torch.Size([1]), torch.Size([2])),
            "builtin": (len, torch.relu),
            "function": (torch.nn.functional.silu, torch.nn.functional.relu),
            "partial": (functools.partial(max, 1), functools.partial(max, 2)),
            "class": (int, torch.nn.Linear),
            "path": (pathlib.Path("a"), pathlib.Path("b")),
            "date": (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
            "pattern": (re.compile("a"), re.compile("b")),
            "range": (range(1), range(2)),
            "deque": (collections.deque([1]), collections.deque([2])),
            "stream": (io.BytesIO(b"a"), io.BytesIO(b"b")),
            "numpy": (np.float32(1), np.float32(2)),
            "bytes": (bytearray(b"a"), bytearray(b"b")),
            "empty": ([], {}),
        }
        for name, values in kinds.items():
            with pytest.warns(CheckpointWarning, match="saved: 'args.other' on rank 1. Wrap"):
                dc.save(
                    {"args": argparse.Namespace(same=values[0], other=values[1 - dist.get_rank()])}, tmp_path / name
                )

    shardbook.launch(job, 2)


def test_empty_extra_states_keep_their_kind(tmp_path):
    kinds = [((0,), torch.uint8), ((0,), torch.float32), ((0, 3), torch.uint8), ((1,), torch.uint8)]
    values = [None, *(torch.zeros(shape, dtype=dtype) for shape, dtype in kinds)]
    state = {n: dc.mapping.ShardedObject("extra", value, (len(values),), (n,)) for n, value in enumerate(values)}
    dc.save(state, tmp_path)
    none, *tensors = dc.load(state, tmp_path).values()
    assert none is None
    assert [(each.shape, each.dtype) for each in tensors] == kinds


@pytest.mark.parametrize("change", [lambda empty: empty.to("meta"), torch.Tensor.to_sparse], ids=["meta", "sparse"])
def test_an_empty_extra_state_that_cannot_be_saved_is_refused(change, tmp_path):
    value = change(torch.empty(0, dtype=torch.uint8))
    with pytest.raises(CheckpointError, match="sparse, quantized and meta tensors cannot be saved"):
        dc.save({"extra": dc.mapping.ShardedObject("extra", value, (1,), (0,))}, tmp_path)
