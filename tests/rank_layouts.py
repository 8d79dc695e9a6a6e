"""A GPT and its per-rank state dicts, cut with plain torch calls so that they owe nothing to Shardbook's tables."""

import io
import itertools
import tarfile

import torch
import yaml

HIDDEN, FFN, VOCABULARY = 16, 8, 16


def gpt(layers=4, experts=0, tied=False):
    """Megatron Core's names. No two values are equal."""
    shapes = {"embedding.word_embeddings.weight": (VOCABULARY, HIDDEN)}
    for layer in range(layers):
        block = {
            "self_attention.linear_qkv.layer_norm_weight": (HIDDEN,),
            "self_attention.linear_qkv.weight": (3 * HIDDEN, HIDDEN),
            "self_attention.linear_qkv.bias": (3 * HIDDEN,),
            "self_attention.linear_proj.weight": (HIDDEN, HIDDEN),
            "self_attention.linear_proj.bias": (HIDDEN,),
        }
        for mlp in [f"mlp.experts.local_experts.{expert}" for expert in range(experts)] or ["mlp"]:
            block[f"{mlp}.linear_fc1.weight"], block[f"{mlp}.linear_fc1.bias"] = (2 * FFN, HIDDEN), (2 * FFN,)
            block[f"{mlp}.linear_fc2.weight"] = (HIDDEN, FFN)
        if experts:
            block["mlp.router.weight"] = (experts, HIDDEN)
        shapes |= {f"decoder.layers.{layer}.{name}": shape for name, shape in block.items()}
    shapes["decoder.final_layernorm.weight"] = (HIDDEN,)
    if not tied:
        shapes["output_layer.weight"] = (VOCABULARY, HIDDEN)
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    values = torch.arange(sum(sizes), dtype=torch.float32).split(sizes)
    return {name: each.view(shapes[name]).clone() for name, each in zip(shapes, values, strict=True)}


def tensor_slice(name, tensor, rank, tp):
    if "linear_fc1" in name:
        return torch.cat([half.chunk(tp)[rank] for half in tensor.chunk(2)])
    if name.endswith(("linear_proj.weight", "linear_fc2.weight")):
        return tensor.chunk(tp, dim=1)[rank].contiguous().clone()
    if name.endswith(("qkv.weight", "qkv.bias", "word_embeddings.weight", "output_layer.weight")):
        return tensor.chunk(tp)[rank].clone()
    return tensor


def rank_state(weights, rank, tp, layers, first, last, experts=(), prefix=""):
    """What tensor-parallel `rank` holds of a stage with the global `layers` and `experts`."""
    if last and not first:
        weights = {"output_layer.weight": weights["embedding.word_embeddings.weight"], **weights}
    state = {}
    for name, tensor in weights.items():
        parts = name.split(".")
        if parts[1] == "layers":
            if int(parts[2]) not in layers or ("local_experts" in parts and int(parts[6]) not in experts):
                continue
            parts[2] = str(layers.index(int(parts[2])))
            if "local_experts" in parts:
                parts[6] = str(experts.index(int(parts[6])))
        elif not (first if parts[0] == "embedding" else last):
            continue
        state[prefix + ".".join(parts)] = tensor_slice(name, tensor, rank, tp)
    return state


def nemo_ranks(weights, tp, pp, layers=4):
    """The state dict of each of NeMo's rank folders."""
    each = layers // pp
    return {
        f"tp_rank_{rank:02d}_pp_rank_{stage:03d}" if pp > 1 else f"mp_rank_{rank:02d}": rank_state(
            weights, rank, tp, range(stage * each, (stage + 1) * each), stage == 0, stage == pp - 1, prefix="model."
        )
        for rank, stage in itertools.product(range(tp), range(pp))
    }


def nemo_config(tp=1, pp=1, tied=False):
    return {
        "mcore_gpt": True,
        "num_layers": 4,
        "activation": "fast-swiglu",
        "share_embeddings_and_output_weights": tied,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
    }


def saved(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream, **options)
    return stream.getvalue()


def pack(path, config, members, mode="w", prefix="./"):
    """A .nemo made with tarfile. A member that is not bytes goes through ``torch.save``."""
    with tarfile.open(path, mode) as archive:
        for name, value in {"model_config.yaml": yaml.safe_dump(config).encode(), **members}.items():
            data = value if isinstance(value, bytes) else saved(value)
            member = tarfile.TarInfo(prefix + name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def read_all(checkpoint, prefix=""):
    return {name.removeprefix(prefix): tensor.read() for name, tensor in checkpoint.tensors.items()}


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
