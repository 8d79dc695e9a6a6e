"""Any layout saved must load as any other, on both backends and through every strategy."""

import itertools
import math
import random

import pytest
import torch
import torch.distributed as dist

import shardbook
from corpus import same_bits
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing import ShardedTensor, ShardedTensorFactory
from shardbook.dist_checkpointing.serialization import (
    get_default_load_sharded_strategy,
    get_default_save_sharded_strategy,
)
from shardbook.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8, torch.uint8, torch.bool]
TORCH_DIST_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.uint16, torch.int16, torch.int32]


def random_tensors(seed, backend):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtypes = DTYPES + TORCH_DIST_DTYPES * (backend == "torch_dist")
    tensors = {}
    for number in range(42):
        shape = [rng.choice([1, 2, 3, 4, 6, 7]) for _ in range(rng.randrange(5))]
        shape = {0: [3, 0], 1: [6, 1400]}.get(number, shape)  # one empty, and one wide enough to be read by rows
        tensors[f"t{number}"] = (
            (torch.rand(shape, generator=generator) * 100 - 9).round().to(dtypes[number % len(dtypes)])
        )
    return tensors


def random_layout(tensors, seed, even, blank):
    """This rank's shards, and the values they should hold. Shards go to random ranks, some twice and some flattened."""
    rng, rank, world = random.Random(seed), dist.get_rank(), dist.get_world_size()
    shards, values = {}, {}
    for key, tensor in tensors.items():
        cuts = []
        for length in tensor.shape:
            step = rng.choice([n for n in range(1, length + 1) if length % n == 0 and length // n <= 3] or [1])
            inner = range(0, length, step) if even else rng.choices(range(length + 1), k=rng.randrange(3))
            cuts.append(list(itertools.pairwise(sorted({0, length, *inner}))) or [(0, 0)])
        for cell in itertools.product(*cuts):
            part = tensor[tuple(slice(*span) for span in cell)]
            prepended = int(part.shape[:1] == (1,) and rng.random() < 0.5)
            part = part[0] if prepended else part
            cut = rng.randint(0, part.numel())
            for flat in [slice(0, cut), slice(cut, part.numel())] if rng.random() < 0.4 else [None]:
                value = part if flat is None else part.flatten()[flat]
                for replica in range(rng.choice([1, 1, 2])):
                    strided = rng.random() < 0.3
                    if rng.randrange(world) == rank:
                        data = torch.empty((*value.shape, 2), dtype=value.dtype)[..., 0] if strided else value.clone()
                        data.copy_(torch.ones(value.shape) if blank else value)
                        name, offset = len(shards), tuple(start for start, _ in cell)
                        shards[name] = ShardedTensor(
                            key,
                            data,
                            value.dtype,
                            part.shape,
                            tensor.shape,
                            offset,
                            None,
                            replica,
                            prepended,
                            False,
                            flat,
                        )
                        values[name] = value
    return shards, values


def save_random(path, seed, backend, parallel=False, asynchronous=False):
    shards, _ = random_layout(random_tensors(seed, backend), seed, even=backend == "zarr", blank=False)
    strategy = get_default_save_sharded_strategy(backend, 1)
    strategy = FullyParallelSaveStrategyWrapper(strategy) if parallel else strategy
    if request := dc.save(shards, path, strategy, async_sharded_save=asynchronous):
        request.execute_sync()


def load_random(path, seed, backend, parallel=False, verify=True):
    shards, values = random_layout(random_tensors(seed, backend), seed + 1000, even=False, blank=True)
    strategy = get_default_load_sharded_strategy(path)
    loaded = dc.load(
        shards, path, FullyParallelLoadStrategyWrapper(strategy) if parallel else strategy, verify_integrity=verify
    )
    assert loaded.keys() == values.keys()
    return [shards[name].key for name in values if not same_bits(loaded[name], values[name])]


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
@pytest.mark.parametrize(("seed", "savers", "loaders"), [(1, 4, 3), (2, 1, 2), (3, 3, 1)])
def test_random_layouts(tmp_path, backend, seed, savers, loaders):
    shardbook.launch(save_random, savers, tmp_path / "c", seed, backend)
    assert shardbook.launch(load_random, loaders, tmp_path / "c", seed, backend) == [[]] * loaders
    opened = shardbook.open(tmp_path / "c")
    for key, tensor in random_tensors(seed, backend).items():
        assert same_bits(opened.tensors[key].read(), tensor)


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_every_save_strategy_pairs_with_every_load_strategy(tmp_path, backend):
    def pairings():
        wrong = []
        for parallel, asynchronous in itertools.product([False, True], repeat=2):
            path = tmp_path / f"{parallel}-{asynchronous}"
            save_random(path, 7, backend, parallel, asynchronous)
            wrong += load_random(path, 7, backend, verify=asynchronous) + load_random(path, 7, backend, parallel=True)
        return wrong

    assert shardbook.launch(pairings, 2, timeout=120) == [[], []]


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_flattened_over_dp3_loads_at_tp6(tmp_path, backend):
    def run():
        rank = dist.get_rank()
        tp, dp = rank % 2, rank // 2
        flat = slice(2 * dp, 2 * dp + 2)
        data = torch.arange(12).view(2, 6).chunk(2, dim=1)[tp].flatten()[flat]
        shard = ShardedTensor.from_rank_offsets_flat("w", data, (2, 3), (1, tp, 2), flattened_range=flat)
        dc.save({"w": shard}, tmp_path, (backend, 1))
        wanted = ShardedTensor.from_rank_offsets("w", torch.empty(2, 1, dtype=torch.int64), (1, rank, 6))
        return data.tolist(), dc.load({"w": wanted}, tmp_path)["w"].flatten().tolist()

    saved, loaded = zip(*shardbook.launch(run, 6), strict=True)
    assert saved == ([0, 1], [3, 4], [2, 6], [5, 9], [7, 8], [10, 11])
    assert loaded == ([0, 6], [1, 7], [2, 8], [3, 9], [4, 10], [5, 11])
    assert (tmp_path / "w.sync").is_dir() == (backend == "zarr")


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
@pytest.mark.parametrize(("rows", "expected"), [(2, [[1, 2], [3, 4]]), (4, [[1, 2], [3, 4], [5, 6], [0, 0]])])
def test_shape_mismatch_crops_or_pads_only_when_allowed(tmp_path, backend, rows, expected):
    dc.save({"e": ShardedTensor.from_rank_offsets("e", torch.arange(1.0, 7).view(3, 2))}, tmp_path, (backend, 1))
    wanted = ShardedTensor.from_rank_offsets("e", torch.full((rows, 2), 9, dtype=torch.bfloat16))
    with pytest.raises(shardbook.CheckpointError, match=r"\(3, 2\).*allow_shape_mismatch"):
        dc.load({"e": wanted}, tmp_path)
    wanted.allow_shape_mismatch = True
    loaded = dc.load({"e": wanted}, tmp_path)["e"]
    assert (loaded.dtype, loaded.tolist()) == (torch.bfloat16, expected)


def swiglu(weight):
    def build(key, data, replica_id, flattened_range):
        rank, world = dist.get_rank(), dist.get_world_size()
        halves = enumerate(data.chunk(2))
        return [ShardedTensor.from_rank_offsets(key, half, (0, i * world + rank, 2 * world)) for i, half in halves]

    return ShardedTensorFactory("fc1", weight, build, torch.cat)


def test_factory_applies_to_a_weight_and_its_moments(tmp_path):
    from shardbook.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map, optim_state_to_sharding_state

    def state(values):
        weight = torch.nn.Parameter(torch.tensor(values))
        optimizer = torch.optim.SGD([weight], lr=0.0, momentum=0.9)
        weight.grad = -weight.detach()
        optimizer.step()
        model, moments = {"fc1": swiglu(weight)}, optimizer.state_dict()
        optim_state_to_sharding_state(moments, get_param_id_to_sharded_param_map(model, [weight]))
        return {"model": model, "optimizer": moments}

    shardbook.launch(lambda: dc.save(state([[1.0, 10.0], [2.0, 20.0]][dist.get_rank()]), tmp_path), 2)
    (loaded,) = shardbook.launch(lambda: dc.load(state([0.0] * 4), tmp_path), 1)
    assert loaded["model"]["fc1"].tolist() == [1, 2, 10, 20]
    assert loaded["optimizer"]["state"][0]["momentum_buffer"].tolist() == [-1, -2, -10, -20]
    (group,) = loaded["optimizer"]["param_groups"]
    assert (group["momentum"], group["params"]) == (0.9, [0])
    assert set(shardbook.open(tmp_path).tensors) == {"fc1", "optimizer.state.momentum_buffer.fc1"}


def test_dtensors_need_no_wrapping(tmp_path):
    full = torch.arange(15.0).view(3, 5)

    def tensors(values):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        world = dist.get_world_size()
        line = init_device_mesh("cpu", (world,))
        grid = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("dp", "tp"))
        placed = {
            "uneven": (line, [Shard(0)]),
            "grid": (grid, [Shard(1), Shard(0)]),
            "replicated": (grid, [Replicate(), Shard(1)]),
            "on_a_submesh": (grid["tp"], [Shard(1)]),
        }
        return {"model": {name: distribute_tensor(values.clone(), *where) for name, where in placed.items()}}

    def load():
        loaded = dc.load(tensors(torch.zeros(3, 5)), tmp_path)["model"]
        return {name: tensor.full_tensor().tolist() for name, tensor in loaded.items()}

    shardbook.launch(lambda: dc.save(tensors(full), tmp_path), 4)
    names = ["uneven", "grid", "replicated", "on_a_submesh"]
    assert shardbook.launch(load, 2) == [dict.fromkeys(names, full.tolist())] * 2
    assert torch.equal(shardbook.open(tmp_path).tensors["model.uneven"].read(), full)


def test_the_parallel_wrapper_balances_bytes_and_reads_each_shard_once(tmp_path):
    def run():
        from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

        def state(fill):
            sizes = {"a": 4000, "b": 3000, "c": 1000}
            return {
                key: ShardedTensor.from_rank_offsets(key, torch.full((size,), fill), replica_id=dist.get_rank())
                for key, size in sizes.items()
            }

        class Counting(TorchDistLoadShardedStrategy):
            def load(self, shards, folder):
                self.keys = sorted(shard.key for shard in shards.values())
                return super().load(shards, folder)

        dc.save(state(1.0), tmp_path, FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy()))
        loaded = dc.load(state(0.0), tmp_path, FullyParallelLoadStrategyWrapper(counting := Counting()))
        return counting.keys, sum(tensor.sum().item() for tensor in loaded.values())

    assert shardbook.launch(run, 2) == [(["a"], 8000), (["b", "c"], 8000)]
    first, second = (path.stat().st_size for path in sorted(tmp_path.glob("*.distcp")))
    assert math.isclose(first, second, rel_tol=0.1)


@pytest.mark.parametrize("damaged", [0, 2])
def test_each_of_many_small_chunks_is_checked(tmp_path, damaged):
    """The first chunk of a kind teaches its framing, and later ones are read in one go."""
    wholes = [torch.arange(16.0).view(4, 4) + 100 * number for number in range(3)]
    dc.save({f"w{n}": dc.ShardedTensor.from_rank_offsets(f"w{n}", each) for n, each in enumerate(wholes)}, tmp_path)
    data = bytearray((tmp_path / "__0_0.distcp").read_bytes())
    data[data.index(wholes[damaged].numpy().tobytes()) + 63] ^= 1  # in the columns of the rank that does not check
    (tmp_path / "__0_0.distcp").write_bytes(data)

    def load():
        place = (1, dist.get_rank(), 2)
        wanted = {f"w{n}": dc.ShardedTensor.from_rank_offsets(f"w{n}", torch.zeros(4, 2), place) for n in range(3)}
        assert torch.equal(dc.load(wanted, tmp_path, verify_integrity=False)["w1"], wholes[1].chunk(2, 1)[place[1]])
        with pytest.raises(shardbook.CheckpointError, match=f"the data of 'w{damaged}'"):
            dc.load(wanted, tmp_path)

    shardbook.launch(load, 2)
