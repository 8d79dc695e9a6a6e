"""Copies of a rank's shards in host memory, so that training can go on while they are written."""

import ctypes

import torch

from shardbook.formats.distributed.folder import Piece
from shardbook.tensors import is_plain_memory

_Kind = tuple[torch.Size, torch.dtype, bool]
# The buffers of the last finished save. New memory costs a page fault for every page, and pinned memory far more.
_spare: list[dict[_Kind, list[torch.Tensor]]] = []


class Snapshot:
    """Takes the copies at once. As a context manager it lends them out, and then frees them for the next save."""

    def __init__(self, pieces: list[Piece]) -> None:
        spare = _spare.pop() if _spare else {}
        self._buffers: dict[_Kind, list[torch.Tensor]] = {}
        self._copies: list[Piece] = []
        devices = set()
        for piece in pieces:
            data = piece.data
            assert isinstance(data, torch.Tensor)
            kind = (data.shape, data.dtype, data.is_cuda)
            if spare.get(kind):
                buffer = spare[kind].pop()
            else:
                with torch.inference_mode(False):  # or a later save outside that mode could not reuse it
                    buffer = torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=data.is_cuda)
            if is_plain_memory(data) and torch.get_num_threads() == 1:  # as under torchrun, where C's copy is faster
                ctypes.memmove(buffer.data_ptr(), data.data_ptr(), data.nbytes)
            else:
                buffer.copy_(data.detach(), non_blocking=data.is_cuda)
            if data.is_cuda:
                devices.add(data.device)
            self._buffers.setdefault(kind, []).append(buffer)
            self._copies.append(piece._replace(data=buffer))
        for device in devices:
            torch.cuda.synchronize(device)

    def __enter__(self) -> list[Piece]:
        return self._copies

    def __exit__(self, *_: object) -> None:
        _spare[:] = [self._buffers]
        self._buffers, self._copies = {}, []
