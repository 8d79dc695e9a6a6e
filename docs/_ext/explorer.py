"""The layout explorer's data. The package computes every box and overlap here; explorer.js only draws them."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from shardbook.drawing import RANK_COLOURS
from shardbook.geometry import Box

SIZES = {"tp": (1, 2, 4), "pp": (1, 2, 4), "dp": (1, 2, 3)}
EXPERT_SIZES = {"tp": (1, 2, 4), "ep": (1, 2, 4), "dp": (1, 2)}
RANK_ORDER = ("pp", "dp", "ep", "tp")  # Megatron's: neighbouring ranks differ in the last
MODEL = {"vocab_size": 32, "hidden_size": 16, "num_layers": 4, "num_attention_heads": 8, "ffn_hidden_size": 16}
MOMENT = "optimizer.state.exp_avg."
LAYERS, EXPERTS, HIDDEN, EXPERT_WIDTH = 2, 4, 32, 12


def shards_of_rank(tp: tuple[int, int], pp: tuple[int, int], dp: tuple[int, int]) -> Iterator[Any]:
    """The ShardedTensors of one rank, given as (rank, size) on each axis. Describing them takes no process group."""
    from shardbook.dist_checkpointing.dict_utils import nested_values
    from shardbook.dist_checkpointing.mapping import ShardedTensor, apply_factories
    from shardbook.training import GPT, DistributedAdam, GPTConfig
    from shardbook.training.parallel import Axis, ParallelLayout

    layout = ParallelLayout(Axis(*tp), Axis(*pp), Axis(*dp))
    model = GPT(GPTConfig(**MODEL), layout)
    weights = model.sharded_state_dict()
    moments = DistributedAdam(model, layout).sharded_state_dict(weights)["param_state"]
    state = {"weights": weights, "moments": [kinds["exp_avg"] for kinds in moments.values()]}
    apply_factories(state)
    return (leaf for leaf in nested_values(state) if isinstance(leaf, ShardedTensor) and "norm" not in leaf.key)


def expert_shards_of_rank(tp: tuple[int, int], ep: tuple[int, int], dp: tuple[int, int]) -> Iterator[Any]:
    """The same for a model's experts. Each is the small GPT's MLP, placed by its layer and its number."""
    import torch

    from shardbook.dist_checkpointing.dict_utils import nested_values
    from shardbook.dist_checkpointing.mapping import ShardedTensor, apply_factories
    from shardbook.training import GPTConfig
    from shardbook.training.gpt import MLP
    from shardbook.training.parallel import Axis, ParallelLayout

    config = GPTConfig(hidden_size=HIDDEN, ffn_hidden_size=EXPERT_WIDTH)
    mlp = MLP(config, ParallelLayout(tp=Axis(*tp), dp=Axis(*dp)), torch.zeros)
    state = [
        mlp.sharded_state_dict("decoder.layers.mlp.experts.experts.", ((0, layer, LAYERS), (1, expert, EXPERTS)))
        for layer in range(LAYERS)
        for expert in Axis(*ep).part(torch.arange(EXPERTS)).tolist()
    ]
    apply_factories(state)
    return (leaf for leaf in nested_values(state) if isinstance(leaf, ShardedTensor) and "norm" not in leaf.key)


def compute(sizes: dict[str, tuple[int, ...]], shards_of: Callable[..., Iterator[Any]]) -> dict[str, Any]:
    """Number every distinct box, then say which boxes each rank of each layout holds, and which boxes overlap."""
    from shardbook.dist_checkpointing.mapping import is_main_replica

    shapes: dict[str, tuple[int, ...]] = {}
    numbers: dict[tuple[str, Box], int] = {}

    def number(key: str, box: Box) -> int:
        return numbers.setdefault((key, box), len(numbers))

    layouts = defaultdict(list)
    order = [axis for axis in RANK_ORDER if axis in sizes]
    for layout in itertools.product(*sizes.values()):
        size = dict(zip(sizes, layout, strict=True))
        for indices in itertools.product(*(range(size[axis]) for axis in order)):
            place = dict(zip(order, indices, strict=True))
            rank = {"place": [place[axis] for axis in sizes]}
            rank |= {state: {"holds": [], "writes": []} for state in ("weights", "moments")}
            for shard in shards_of(**{axis: (place[axis], size[axis]) for axis in sizes}):
                key = shard.key.removeprefix(MOMENT)
                shapes[key] = shard.global_shape
                boxes = [number(key, box) for box in shard.boxes]
                state = rank["weights" if key == shard.key else "moments"]
                state["holds"] += boxes
                state["writes"] += boxes if is_main_replica(shard.replica_id) else []
            layouts[",".join(map(str, layout))].append(rank)

    held = defaultdict(list)
    for key, box in numbers:
        held[key].append(box)
    overlaps = {
        number(key, box): [[number(key, other), number(key, part)] for other in boxes if (part := box.intersect(other))]
        for key, boxes in held.items()
        for box in boxes
    }
    boxes = [[list(shapes).index(key), *box] for key, box in numbers]
    return {"sizes": sizes, "tensors": list(shapes.items()), "boxes": boxes, "layouts": layouts, "overlaps": overlaps}


def dense() -> dict[str, Any]:
    return compute(SIZES, shards_of_rank)


def experts() -> dict[str, Any]:
    return compute(EXPERT_SIZES, expert_shards_of_rank)


class LayoutExplorer(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        everything = {"colours": RANK_COLOURS, "models": {"dense": dense(), "experts": experts()}}
        data = json.dumps(everything, separators=(",", ":")).replace("<", r"\u003c")
        static = "../" * self.env.docname.count("/") + "_static"
        html = (
            f'<div id="explorer"><noscript>The explorer needs JavaScript.</noscript></div>'
            f'<script type="application/json" id="explorer-data">{data}</script>'
            f'<script src="{static}/explorer.js" defer></script>'
        )
        return [nodes.raw("", html, format="html")]


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("layout-explorer", LayoutExplorer)
    app.add_css_file("explorer.css")
    return {"parallel_read_safe": True, "parallel_write_safe": True}
