"""The options that every writer takes."""

from dataclasses import dataclass, field

from shardbook.formats.torchfile.saving import Advance
from shardbook.storage.location import Location
from shardbook.storage.resuming import Resumption
from shardbook.team import Team
from shardbook.tensors import BLOCK_BYTES

DEFAULT_MAX_MEMORY = 256 << 20


@dataclass(frozen=True)
class WriteOptions:
    """How to write. A format uses the options that apply to it."""

    overwrite: bool = False
    max_memory: int = DEFAULT_MAX_MEMORY
    #: Called with the number of tensor bytes just written.
    progress: Advance | None = None
    #: The ranks that share the work. All must make the same call.
    team: Team = field(default_factory=Team)
    #: Inputs besides the checkpoint's own location, which the output must not replace.
    inputs: tuple[Location, ...] = ()
    max_shard_size: int | None = None
    compress: bool = False
    #: How many data files a rank writes at once, and how much it hands to the system at a time.
    thread_count: int = 1
    io_block_bytes: int | None = None
    #: With this, a write to a local folder continues an interrupted one, and can be continued.
    resumption: Resumption | None = None

    @property
    def block_bytes(self) -> int:
        """The size of a streamed block. It leaves room for the copies that casting and averaging make."""
        return max(4096, min(BLOCK_BYTES, self.max_memory // 32))
