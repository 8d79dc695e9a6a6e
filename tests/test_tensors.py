"""Lazy tensors against real ones."""

import io
import random
from functools import partial

import pytest
import torch

import shardbook
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.formats.torchfile.loading import torch_load
from shardbook.geometry import Box
from shardbook.storage.location import MemoryFile
from shardbook.tensors import concatenate, finish_checks, resized, stack


class CountingFile(MemoryFile):
    bytes_read = 0

    def read_into(self, offset, buffer):
        self.bytes_read += len(buffer)
        super().read_into(offset, buffer)


def stored(tensor, flip=None):
    torch.save(tensor, stream := io.BytesIO())
    data = bytearray(stream.getvalue())
    lazy = torch_load(file := CountingFile("file", data), lazy=True)
    if flip is not None:
        data[lazy.record.offset + flip] ^= 1
    file.bytes_read = 0
    return lazy, file


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_views(seed):
    rng = random.Random(seed)
    real = torch.arange(140.0)[20:].view(4, 5, 6).permute(rng.sample(range(3), 3))
    lazy, _ = stored(real)
    for _ in range(5):
        axis, order = rng.randrange(real.ndim), rng.sample(range(real.ndim), real.ndim)
        start = rng.randrange(real.shape[axis])
        length = rng.randint(1, real.shape[axis] - start)
        real, lazy = rng.choice(
            [
                (real.narrow(axis, start, length), lazy.narrow(axis, start, length)),
                (real.permute(order), lazy.permute(*order)),
                (real.reshape(real.shape[::-1]), lazy.reshape(real.shape[::-1])),
                (torch.cat([real, real], axis), concatenate([lazy, lazy], axis)),
                (torch.stack([real, real], axis).select(0, 0), stack([lazy, lazy], axis).select(0, 0)),
                (torch.cat([real, 0 * real], axis), resized(lazy, axis, 2 * lazy.shape[axis])),
                (real.double(), lazy.to(torch.float64)),
            ]
        )
    assert torch.equal(lazy.read(), real)
    assert torch.equal(torch.cat([block.flatten().clone() for _, block in lazy.blocks(40)]), real.flatten())
    for index in [-1, (..., slice(1, None, 2)), (slice(9, 2), 0), (0, ..., -1)]:
        assert torch.equal(lazy[index], real[index])


@pytest.mark.parametrize("axis", [-3, -1, 0, 2])
def test_a_new_axis_goes_where_torch_puts_it(axis):
    real = torch.arange(30).view(6, 5)
    assert torch.equal(stored(real)[0].unsqueeze(axis).read(), real.unsqueeze(axis))


def test_a_slice_reads_only_its_part():
    lazy, file = stored(torch.ones(16, 4096))
    assert lazy[2:4].nbytes + lazy[:, :256].nbytes == file.bytes_read


def test_reads_in_any_order_check_the_crc_without_reading_again():
    lazy, file = stored(torch.ones(6, 10))
    for row in (4, 0, 5, 2, 1, 3):
        lazy[row]
    finish_checks([lazy])
    assert lazy.record.verified
    assert file.bytes_read == lazy.nbytes


def test_damage_outside_a_window_is_found_every_time():
    lazy, _ = stored(torch.ones(6, 10), flip=239)
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match="CRC-32"):
            lazy.narrow(0, 1, 2).read()


def test_mistakes():
    lazy, _ = stored(torch.ones(2, 3))
    with pytest.raises(IndexError):
        lazy[2]
    with pytest.raises(CheckpointError, match="does not divide"):
        lazy.split(1, 2)
    with pytest.raises(CheckpointError, match="cannot join on axis 0"):
        concatenate([lazy.permute(1, 0), lazy])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("width", "columns"), [(1000, (3, 500)), (1000, (999, 1)), (5000, (100, 7))])
def test_columns_of_a_large_stored_tensor(tmp_path, monkeypatch, width, columns, mapped, sparse):
    if not mapped:
        monkeypatch.setattr("shardbook.storage.local._POPULATE_READ", -1)  # as a system without it answers
    values = torch.arange(2 * 1100 * width, dtype=torch.int32).view(2, 1100, width)
    torch.save({"w": values}, path := tmp_path / "w.pt")
    box = Box((0, 5, columns[0]), (2, 1090, columns[1]))

    def read():
        tensor = shardbook.open(path).tensors["w"]
        found = tensor.read_box(box, sparse)
        finish_checks([tensor])
        return found

    assert torch.equal(read(), values[box.slices])
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="corrupt"):
        read()


@pytest.mark.parametrize("seed", range(20))
def test_each_operation_agrees_with_torch_or_fails_where_it_does(seed):
    """Axes and indices run past both ends, and lengths include 0."""
    rng = random.Random(seed)
    shape = [rng.randrange(4) if rng.random() < 0.2 else rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    real = torch.arange(float(torch.Size(shape).numel())).view(shape)
    lazy, _ = stored(real)
    for _ in range(40):
        axis, start, length = rng.randint(-4, 4), rng.randint(-5, 5), rng.randint(-1, 4)
        other = torch.ones([length + 1 if rng.random() < 0.3 else each for each in shape])
        for expected, found, arguments in [
            (real.narrow, lazy.narrow, (axis, start, length)),
            (real.select, lazy.select, (axis, start)),
            (real.unsqueeze, lazy.unsqueeze, (axis,)),
            (partial(torch.cat, [real, other]), partial(concatenate, [lazy, other]), (axis,)),
            (partial(torch.stack, [real, real]), partial(stack, [lazy, lazy]), (axis,)),
        ]:
            if shape == [0] or other.shape == (0,):
                continue  # torch.cat passes over such a tensor, whatever the axis
            try:
                wanted = expected(*arguments)
            except (IndexError, RuntimeError):
                with pytest.raises((IndexError, CheckpointError)):
                    found(*arguments)
            else:
                assert torch.equal(found(*arguments).read(), wanted), (expected, arguments)


def test_joining_names_both_dtypes_rather_than_widening_a_model():
    with pytest.raises(CheckpointError, match=r"<tensor bfloat16 \[2\]> and <tensor float32 \[1\]>"):
        concatenate([stored(torch.ones(2).bfloat16())[0], torch.ones(1)])
