"""A tensor whose memory does not hold its values is saved and loaded by value, wherever it is put."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import shardbook
from opaque_tensors import Dequantizing, DropsCopies, ReadOnly, Scaled
from shardbook import CheckpointError
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor, ShardedTensorFactory
from shardbook.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map
from shardbook.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper
from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from shardbook.tensors import in_memory

whole = ShardedTensor.from_rank_offsets


class TaggedParameter(nn.Parameter):
    pass


KINDS = {
    "scaled": Scaled,
    "dequantizing": Dequantizing,
    "two_tensor": lambda x: TwoTensor(x, x.clone()),
    "parameter_of_scaled": lambda x: nn.Parameter(Scaled(x)),
    "parameter_subclass": TaggedParameter,
    "negative_view": lambda x: torch._neg_view(-x),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def counting(rows=4, columns=6):
    return torch.arange(rows * columns).reshape(rows, columns).remainder(101).float()


def values_of(tensor):
    return (tensor.held() if isinstance(tensor, Scaled) else getattr(tensor, "a", tensor)).tolist()


def halves(key, data):
    def build(key, data, *_):
        return [whole(key, half, (0, index, 2)) for index, half in enumerate(data.chunk(2))]

    return ShardedTensorFactory(key, data, build, torch.cat)


def flat(key, data):
    return ShardedTensor.from_rank_offsets_flat(key, data, (4, 6), flattened_range=slice(0, 24))


@each_kind
@pytest.mark.parametrize(("backend", "in_background"), [("torch_dist", False), ("torch_dist", True), ("zarr", False)])
def test_it_is_saved_by_value_in_every_place(tmp_path, make, backend, in_background):
    state = {
        "small": whole("small", make(counting())),
        "large": whole("large", make(counting(300, 300))),
        "zeros": whole("zeros", make(torch.zeros(3))),
        "flat": flat("flat", make(counting().flatten())),
        "halves": halves("halves", make(counting())),
        "object": ShardedObject("object", (make(counting()),), (1,), (0,)),
        "common": make(counting()),
    }
    request = dc.save(state, tmp_path, (backend, 1), async_sharded_save=in_background)
    if request:
        with torch.no_grad():
            state["small"].data.copy_(torch.ones(4, 6))
        request.execute_sync()
    saved = shardbook.open(tmp_path)
    found = [saved.tensors[key].read() for key in ("small", "flat", "halves")]
    found += [saved.objects["object/shard_0_1"][0], torch.load(tmp_path / "common.pt")["common"]]
    assert [each.tolist() for each in found] == [counting().tolist()] * 5
    assert (saved.tensors["large"].read() == counting(300, 300)).all()
    assert saved.tensors["zeros"].read().tolist() == [0, 0, 0]


def test_conjugate_views_keep_their_sign(tmp_path):
    view = torch.tensor([1 + 2j, 3 - 4j]).conj()
    dc.save({"w": whole("w", view), "common": view}, tmp_path)
    target = torch.zeros(2, dtype=torch.complex64).conj()
    loaded = dc.load({"w": whole("w", target)}, tmp_path)
    stored = shardbook.open(tmp_path).tensors["w"].read()
    assert stored.tolist() == target.tolist() == loaded["common"].tolist() == [1 - 2j, 3 + 4j]


def save_in_two_chunks(path):
    dc.save({"w": halves("w", counting())}, path)


@each_kind
@pytest.mark.parametrize(("wrap", "shape"), [(whole, (4, 6)), (halves, (4, 6)), (flat, (24,))])
def test_a_load_fills_it_and_returns_the_values(tmp_path, make, wrap, shape):
    save_in_two_chunks(tmp_path)
    target = make(torch.full(shape, 1000.0))
    with torch.no_grad():
        loaded = dc.load({"w": wrap("w", target)}, tmp_path)["w"]
    assert values_of(target) == loaded.tolist() == counting().reshape(shape).tolist()


def test_the_result_keeps_the_precision_that_the_parameter_loses(tmp_path):
    dc.save({"w": whole("w", torch.tensor([100.25, 1.0]))}, tmp_path)
    target = Scaled(torch.tensor([100.0, 1.0]))
    assert dc.load({"w": whole("w", target)}, tmp_path)["w"].tolist() == [100.25, 1]
    assert values_of(target) == [100, 1]


def test_a_fully_parallel_load_fills_every_replica(tmp_path):
    save_in_two_chunks(tmp_path)

    def load():
        target = Scaled(torch.zeros(4, 6))
        strategy = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy())
        dc.load({"w": whole("w", target, replica_id=dist.get_rank())}, tmp_path, strategy)
        return target.held().tolist()

    assert shardbook.launch(load, 2) == [counting().tolist()] * 2


def test_one_inside_a_dtensor_is_saved_and_filled(tmp_path):
    def save_and_load():
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        mesh = init_device_mesh("cpu", (1,))
        with torch.no_grad():
            source, target = (DTensor.from_local(Scaled(x), mesh, [Shard(0)]) for x in (counting(), torch.ones(4, 6)))
        dc.save({"w": source}, tmp_path)
        dc.load({"w": target}, tmp_path)
        return target._local_tensor.held().tolist()

    assert shardbook.launch(save_and_load, 1) == [counting().tolist()]


@pytest.mark.parametrize("wrap", [whole, lambda _, tensor: tensor], ids=["shard", "common"])
def test_one_that_gives_no_values_is_refused(tmp_path, wrap):
    with pytest.raises(CheckpointError, match=r"Cannot read the values of .* DropsCopies"):
        dc.save({"w": wrap("w", DropsCopies(counting()))}, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_one_that_takes_no_values_is_refused(tmp_path):
    save_in_two_chunks(tmp_path)
    with pytest.raises(CheckpointError, match=r"Cannot load into 'w', which is a ReadOnly"):
        dc.load({"w": whole("w", ReadOnly(torch.ones(4, 6)))}, tmp_path)


def test_a_tool_reads_it_by_value():
    assert in_memory(Dequantizing(counting())).read().tolist() == counting().tolist()


def test_a_frozen_one_is_not_taken_for_a_detached_parameter():
    frozen, trained, unwrapped = (nn.Parameter(Scaled(counting())) for _ in range(3))
    state = {"frozen": whole("frozen", frozen), "trained": whole("trained", trained)}
    assert list(get_param_id_to_sharded_param_map(state, [unwrapped, trained])) == [1]


def test_one_that_only_watches_operations_comes_back_as_itself(tmp_path):
    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    save_in_two_chunks(tmp_path)
    target = torch.zeros(4, 6).as_subclass(Watching)
    assert dc.load({"w": whole("w", target)}, tmp_path)["w"] is target and target.tolist() == counting().tolist()
    parameter = nn.Parameter(torch.zeros(4, 6).as_subclass(Watching))
    assert dc.load({"w": halves("w", parameter)}, tmp_path)["w"].tolist() == parameter.tolist() == counting().tolist()


def test_one_that_a_factory_does_not_put_together_again_is_named(tmp_path):
    save_in_two_chunks(tmp_path)
    factory = halves("w", Scaled(torch.zeros(4, 6)))
    factory.merge_fn = list
    with pytest.warns(UserWarning, match="factories w may not have been filled"):
        assert torch.cat(dc.load({"w": factory}, tmp_path)["w"]).tolist() == counting().tolist()
