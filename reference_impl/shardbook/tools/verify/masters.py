"""Hold an optimizer's master weights against the weights, which they replace on the first step after a resume."""

from shardbook.checkpoint import Checkpoint
from shardbook.errors import some
from shardbook.models.masters import in_step, named_masters, unlike_masters
from shardbook.models.optimizer import RESHARDABLE, optimizer_format
from shardbook.team import Team
from shardbook.tools.scanning import for_each


def master_findings(checkpoint: Checkpoint, block_bytes: int, team: Team) -> tuple[list[str], list[str]]:
    """The errors and the warnings about master weights that are stored by name. Collective."""
    tensors = checkpoint.tensors
    pairs = [(name, key) for name, key in named_masters(checkpoint).items() if key]
    if not pairs or unlike_masters(checkpoint):
        return [], []

    def size(pair: tuple[str, str]) -> int:
        return tensors[pair[0]].nbytes

    def if_wrong(pair: tuple[str, str]) -> str | None:
        return None if in_step(tensors[pair[0]], tensors[pair[1]], block_bytes) else pair[1]

    mine = for_each(if_wrong, team.share(pairs, size), size)
    wrong = team.agree(mine, lambda shares: sorted({key for share in shares for key in share if key}))
    if not wrong:
        return [], []
    finding = (
        f"The optimizer's master weights do not round to {len(wrong)} of the {len(pairs)} weights ({some(wrong, 3)}), "
        "and a resume would overwrite the weights with them."
    )
    cure = "Load the weights alone, or drop the state with `shardbook convert --no-optimizer`."
    found = optimizer_format(checkpoint)
    if "average" in checkpoint.notes:
        return [], [f"{finding} That would undo the average. {cure}"]
    if found and found.name == RESHARDABLE:
        cause = (
            f"megatron-core 0.19.2 misplaces master weights and moments when it saves padded buckets as {RESHARDABLE}"
        )
        return [f"{finding} Either the weights were changed after the save, or the state is wrong: {cause}. {cure}"], []
    return [], [f"{finding} {cure}"]
