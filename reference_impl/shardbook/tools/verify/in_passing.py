"""What `verify` would find wrong with a tool's source, found while the tool reads it, so that its report can say so."""

from dataclasses import replace

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.geometry import Box
from shardbook.models.buckets import bucket_padding
from shardbook.team import Team
from shardbook.tensors import LazyTensor, Unreadable
from shardbook.tools.scanning import finite_and_zero, widened
from shardbook.tools.verify.divergence import NonFinite, judge
from shardbook.tools.verify.file_checks import Hashed, Listing
from shardbook.tools.verify.meaning import mismatch


def source_problems(source: Checkpoint, check_config: bool = True) -> list[str]:
    """A sentence for each problem that needs no pass over the weights."""
    problems, listing = list(source.problems), Listing()
    if check_config and (error := mismatch(source)):
        problems.append(str(error))
    if source.location is not None:
        listing.add_all(source.location)
    copied = {file.label for file in source.artifacts.values()}
    for name, check in listing.files.items():
        try:
            # A reader checks the CRCs of the data itself. The small files are copied or parsed without one.
            if name in copied or (check.location.name.endswith(".json") and name not in listing.strangers):
                check.check_content(Hashed(), {})
        except CheckpointError as damage:
            problems.append(str(damage))
    return [f"The source has a problem: {problem}" for problem in (*problems, *listing.errors)]


class _Watched(LazyTensor):
    """The same values, with a count of those that are not finite among all that were read."""

    def __init__(self, source: LazyTensor) -> None:
        self.sources, self.shape, self.dtype, self.found = [source], source.shape, source.dtype, NonFinite([])
        self.non_finite_blocks = 0

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        self.sources[0].read_into(box, out, sparse)
        if not finite_and_zero(out.contiguous())[0]:
            self.found.add(widened(out))
            self.non_finite_blocks += 1


class Watch:
    """Looks for the NaN and Inf of a run that diverged, in whatever is read from `checkpoint`."""

    def __init__(self, source: Checkpoint) -> None:
        buckets = bucket_padding(source)  # their padding is uninitialised memory
        floats = {
            name: each
            for name, each in source.tensors.items()
            if each.dtype.is_floating_point
            and each.dtype.itemsize > 1
            and name not in buckets
            and not isinstance(each, Unreadable)
        }
        once = {id(each): _Watched(each) for each in floats.values()}  # tied weights stay one tensor
        self._watched = {name: once[id(each)] for name, each in floats.items()}
        self.checkpoint = replace(source, tensors={**source.tensors, **self._watched})

    @property
    def non_finite_blocks(self) -> int:
        return sum(each.non_finite_blocks for each in self._watched.values())

    def problems(self, team: Team) -> list[str]:
        """Collective."""
        found = [
            name
            for name, each in self._watched.items()
            if each.found != NonFinite([]) and judge(name, each.numel, [each.found], True) == "diverged"
        ]
        names = team.agree(found, lambda shares: sorted({name for share in shares for name in share}))
        return [f"The source has a problem: there is NaN or Inf in {some(names)}, and so in the output."] * bool(names)
