"""A plain DCP folder under torchtitan's names. It is only written here: like any other DCP, `torch_dist` reads it."""

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.formats.destination import Destination
from shardbook.formats.distributed import torch_dist
from shardbook.formats.format import NONE, Format, Holds
from shardbook.formats.writing import WriteOptions


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    destination.write_folder(lambda output: torch_dist.fill(checkpoint, output, options, plain=True), torch_dist.INDEX)


FORMAT = Format(
    "torchtitan",
    lambda _: NONE,
    torch_dist.read,
    write,
    marker=torch_dist.INDEX,
    dialect=Dialect.TORCHTITAN,
    holds=Holds.CONFIG | Holds.FILES,
)
