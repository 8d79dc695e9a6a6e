"""Models cut at drawn layouts by a rule written out here, and saved as Megatron-LM's trainer saves rank files."""

import itertools
import random
import shutil
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import BUNDLED
from rank_layouts import assert_same, pack, read_all
from shardbook.checkpoint import Parallel
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.formats import registry
from shardbook.models import parallel

HIDDEN, EXPERTS, WIDTH, Q, KV, ROTARY = 4, 12, 12, 12, 8, 4
ROWS, COLUMNS, GATED, WHOLE = "rows", "columns", "gate rows and up rows", "whole"


def part(tensor, how, rank, ranks):
    if how == GATED:
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    return tensor if how == WHOLE else tensor.chunk(ranks, dim=int(how == COLUMNS))[rank].clone()


class Job:
    """A model and its layout. `whole` collects the tensors that the ranks' parts were cut from."""

    def __init__(self, seed, **given):
        draw = random.Random(seed)
        self.tp, self.pp, self.ep = draw.choice([1, 2, 3, 4]), draw.choice([1, 2, 3]), draw.choice([1, 2, 3, 4])
        self.etp, self.chunks = draw.randint(1, self.tp), draw.choice([1, 2]) if self.pp > 1 else 1
        self.te, self.latent, self.tied, self.bias, self.gated, self.mtp = (draw.random() < 0.5 for _ in range(6))
        self.experts, self.replicas = draw.choice(["sequential", "grouped", "legacy"]), draw.choice([1, 2])
        vars(self).update(given)
        self.depths = [draw.choice([0, 1, 1, 2]) for _ in range(self.pp * self.chunks - 1)] + [1]
        self.sparse = [draw.random() < 0.7 for _ in range(sum(self.depths) - 1)] + [True]
        self.whole, self.random = {}, torch.Generator().manual_seed(seed)

    def tensor(self, name, *shape):
        if name not in self.whole:
            self.whole[name] = torch.rand(shape, generator=self.random)
        return self.whole[name]

    def mlp(self, prefix, bias):
        first, rows = (GATED, 2 * WIDTH) if self.gated else (ROWS, WIDTH)
        yield f"{prefix}linear_fc1.weight", first, rows, HIDDEN
        yield f"{prefix}linear_fc2.weight", COLUMNS, HIDDEN, WIDTH
        if bias:
            yield from [(f"{prefix}linear_fc1.bias", first, rows), (f"{prefix}linear_fc2.bias", WHOLE, HIDDEN)]

    def dense_rows(self, sparse):
        yield "self_attention.linear_proj.weight", COLUMNS, HIDDEN, 12
        if self.latent:
            for kind, rank, rows in (("q", Q, Q), ("kv", KV, KV + ROTARY)):
                norm = f"linear_{kind}_up_proj.layer_norm_" if self.te else f"{kind}_layernorm."
                yield f"self_attention.linear_{kind}_down_proj.weight", WHOLE if self.te else ROWS, rows, HIDDEN
                yield f"self_attention.linear_{kind}_up_proj.weight", ROWS, 24, rank
                yield f"self_attention.{norm}weight", WHOLE, rank
        else:
            yield "self_attention.linear_qkv.weight", ROWS, 36, HIDDEN
            yield "self_attention.k_layernorm.weight", WHOLE, 2
            yield "self_attention.core_attention.softmax_offset", ROWS, 12
        yield from self.mlp("mlp.shared_experts." if sparse else "mlp.", self.bias)
        if sparse:
            yield "mlp.shared_experts.gate_weight", WHOLE, 1, HIDDEN
            yield "mlp.router.weight", WHOLE, EXPERTS, HIDDEN
            yield from ((f"mlp.router.{name}", WHOLE, EXPERTS) for name in ("bias", "expert_bias"))

    def layer(self, prefix, sparse, tp, etp, ep):
        def spelled(name, expert):
            return f"local_experts.{expert}.{name}" if self.experts == "sequential" else f"{name}{expert}"

        state = {
            name: part(self.tensor(prefix + name, *shape), how, tp, self.tp)
            for name, how, *shape in self.dense_rows(sparse)
        }
        count = EXPERTS // self.ep
        for name, how, *shape in self.mlp("", self.bias and self.experts != "legacy") if sparse else ():
            wholes = (
                self.tensor(f"{prefix}mlp.experts.{spelled(name, ep * count + each)}", *shape) for each in range(count)
            )
            parts = [part(each, how, etp, self.etp) for each in wholes]
            if self.experts != "legacy":
                state |= {f"mlp.experts.{spelled(name, index)}": each for index, each in enumerate(parts)}
            elif "fc1" in name:
                state["mlp.experts.weight1"] = torch.stack(parts).mT.reshape(HIDDEN, -1).contiguous()
            else:
                state["mlp.experts.weight2"] = torch.stack(parts).mT.reshape(-1, HIDDEN).contiguous()
        if sparse and self.experts == "grouped":
            state["mlp.experts.linear_fc1._extra_state"] = torch.empty(0, dtype=torch.uint8)
        return state

    def stage(self, index, tp, etp, ep):
        def rows(name, count=12):
            return part(self.tensor(name, count, HIDDEN), ROWS, tp, self.tp)

        embedding, is_last = "embedding.word_embeddings.weight", index == len(self.depths) - 1
        state = {embedding: rows(embedding)} if index == 0 or (is_last and self.mtp) else {}
        for local, number in enumerate(range(sum(self.depths[:index]), sum(self.depths[: index + 1]))):
            layer = self.layer(f"decoder.layers.{number}.", self.sparse[number], tp, etp, ep)
            state |= {f"decoder.layers.{local}.{name}": each for name, each in layer.items()}
        if is_last and self.mtp:
            prefix = "mtp.layers.0.mtp_model_layer."
            state |= {prefix + name: each for name, each in self.layer(prefix, True, tp, etp, ep).items()}
            state["mtp.layers.0.eh_proj.weight"] = rows("mtp.layers.0.eh_proj.weight")
        if is_last and not self.tied:
            state["output_layer.weight"] = rows("output_layer.weight")
        elif is_last and index:  # beside the prediction layers' embedding, it keeps the values that it began with
            state["output_layer.weight"] = rows(embedding) + self.mtp
        return state

    def save(self, folder, **more):
        args = Namespace(
            num_layers=sum(self.depths),
            num_experts=EXPERTS,
            qk_pos_emb_head_dim=ROTARY,
            mtp_num_layers=int(self.mtp) or None,
            untie_embeddings_and_output_weights=not self.tied,
            tensor_model_parallel_size=self.tp,
            pipeline_model_parallel_size=self.pp,
            expert_model_parallel_size=self.ep,
            expert_tensor_parallel_size=self.etp,
            **more,
        )
        gpus = next(n for n in itertools.count(1) if n % self.tp == n % (self.etp * self.ep) == 0) * self.replicas
        dense = itertools.product(range(gpus // self.tp), range(self.tp))
        sparse = itertools.product(range(gpus // self.etp // self.ep), range(self.ep), range(self.etp))
        for ((dp, tp), (expert_dp, ep, etp)), pp in itertools.product(zip(dense, sparse, strict=True), range(self.pp)):
            if dp == 0 or expert_dp == 0:
                chunks = [self.stage(chunk * self.pp + pp, tp, etp, ep) for chunk in range(self.chunks)]
                models = {f"model{i}" if self.chunks > 1 else "model": each for i, each in enumerate(chunks)}
                rank = folder / (f"mp_rank_{tp:02d}" + f"_{pp:03d}" * (self.pp > 1) + f"_{ep:03d}" * (self.ep > 1))
                rank.mkdir(exist_ok=True)
                torch.save({"args": args, "checkpoint_version": 3.0, **models}, rank / "model_optim_rng.pt")
        return folder


@pytest.mark.parametrize("seed", range(24))
def test_any_layout_joins(seed, tmp_path):
    job = Job(seed)
    checkpoint = shardbook.open(job.save(tmp_path))
    assert_same(read_all(checkpoint), job.whole)
    assert not checkpoint.problems and not checkpoint.unread


@pytest.mark.parametrize(
    ("layout", "more", "message"),
    [
        ({"tp": 1, "etp": 2}, {}, "lacks parts of its experts: with expert_tensor_parallel_size=2 at TP=1"),
        ({"tp": 3, "etp": 2}, {"context_parallel_size": 2}, "write to the same file"),
        ({"tp": 2, "etp": 2}, {"moe_extended_tp": True}, "uses moe_extended_tp"),
        ({"tp": 2, "etp": 2}, {"expert_gtp_weight_remat_size": 2}, "sharded further than by TP"),
        ({"tp": 2, "etp": 1}, {"moe_mlp_glu_interleave_size": 2}, "interleaved gate and up rows"),
    ],
)
def test_what_the_files_cannot_tell_is_refused(layout, more, message, tmp_path):
    with pytest.raises(CheckpointError, match=f"{message}.*distributed checkpoint"):
        shardbook.open(Job(0, pp=1, chunks=1, ep=2, **layout).save(tmp_path, **more))


def test_a_rank_that_never_wrote_is_explained(tmp_path):
    Job(0, tp=4, etp=1, ep=2, pp=1, chunks=1).save(tmp_path)
    shutil.rmtree(tmp_path / "mp_rank_02_000")
    with pytest.raises(DamagedCheckpointError, match="mp_rank_02_000.* is missing.*never write it"):
        shardbook.open(tmp_path)


def test_experts_in_an_unknown_tensor_are_refused(tmp_path):
    for ep in range(2):
        (rank := tmp_path / f"mp_rank_00_00{ep}").mkdir()
        model = {"decoder.layers.0.mlp.experts.linear_fc1.weight": torch.rand(2, 4, 2)}
        torch.save({"args": Namespace(expert_model_parallel_size=2), "model": model}, rank / "model_optim_rng.pt")
    with pytest.raises(CheckpointError, match="experts fused in a way that is not known .*linear_fc1.weight"):
        shardbook.open(tmp_path)


def test_nemo_ranks_with_whole_experts_join_and_are_cut_again(tmp_path):
    job = Job(1, tp=2, etp=1, ep=1, pp=1, chunks=1, experts="grouped", latent=False, mtp=False)
    config = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1, "num_moe_experts": EXPERTS}
    ranks = {f"mp_rank_0{tp}/model_weights.ckpt": job.stage(0, tp, 0, 0) for tp in range(2)}
    source = shardbook.open(pack(tmp_path / "a.nemo", config, ranks))
    assert_same(read_all(source), job.whole)
    registry.write(parallel.split(source, Parallel(4)), tmp_path / "b.nemo", "nemo")
    assert_same(read_all(shardbook.open(tmp_path / "b.nemo")), job.whole)


@pytest.mark.filterwarnings("ignore:.*holds no tokenizer")
@pytest.mark.parametrize("folder", sorted(BUNDLED.glob("models/*_ranks_*")), ids=lambda folder: folder.name)
def test_the_trainers_own_rank_files(folder, tmp_path):
    report = shardbook.convert(folder / "checkpoint", tmp_path / "hf", to="hf")
    assert "problem" not in str(report)
    found, expected = read_all(shardbook.open(tmp_path / "hf")), load_file(folder / "hf_weights.safetensors")
    copies = ("embed_tokens.weight", "shared_head.head.weight")  # which DeepSeek's files repeat in the MTP layer
    assert all(name.endswith(copies) for name in found.keys() - expected.keys())
    assert_same({name: found[name] for name in expected}, expected)
