import json
import shutil
from fractions import Fraction

import pytest
import safetensors.torch
import torch

import shardbook
from corpus import case, same_bits
from damage import THOROUGH, WRITTEN_FORMATS, command, copy, find, flip, snapshot, stored, weights, write
from shardbook import CheckpointError, dist_checkpointing
from shardbook.errors import CheckpointWarning
from shardbook.team import Team
from shardbook.tools.average.mean import round_into

GPT = case("nemo", "gpt_sharded_torch_dist")


def read(path):
    return {name: tensor.read() for name, tensor in shardbook.open(path).tensors.items()}


def constants(folder, values, name="step_{}", **options):
    """A checkpoint for each step, whose one weight has the given value."""
    return [
        write(folder / name.format(step), {"w": torch.full((2,), float(value))}, **options)
        for step, value in values.items()
    ]


def nearest(exact, dtype):
    """The value of a 16-bit type that is nearest to a fraction, or at a tie the even one, by exact arithmetic."""
    guess = int(torch.tensor(float(abs(exact))).to(dtype).view(torch.int16))
    patterns = [each for each in (guess - 1, guess, guess + 1) if each >= 0]
    value_of = {each: torch.tensor(each, dtype=torch.int16).view(dtype).item() for each in patterns}
    best = min(patterns, key=lambda each: (abs(Fraction(value_of[each]) - abs(exact)), each % 2))
    return value_of[best] if exact >= 0 else -value_of[best]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_rounds_once(dtype):
    patterns = torch.cat([torch.arange(4), torch.randint(0x7000, (60,), generator=torch.Generator().manual_seed(0))])
    below, above = ((patterns + step).to(torch.int16).view(dtype).double() for step in (0, 1))
    ties = (below + above) / 2
    values = torch.cat([sign * ties * nudge for sign in (1, -1) for nudge in (1, 1 + 2**-40, 1 - 2**-40, 1 + 2**-52)])
    expected = [nearest(Fraction(value), dtype) for value in values.tolist()]
    assert values.float().to(dtype).tolist() != expected
    out = torch.empty_like(values, dtype=dtype)
    round_into(out, values.clone(), torch.empty_like(values))
    assert out.tolist() == expected


def member(seed, side):
    base = torch.randn(side, side, generator=torch.Generator().manual_seed(99))
    return (base + 0.05 * torch.randn(side, side, generator=torch.Generator().manual_seed(seed))).bfloat16()


def save_members(folder, seeds, side):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    for seed in seeds:
        axis, backend = seed // 4 % 2, ("torch_dist", "zarr")[seed % 3 == 0]
        part = member(seed, side).chunk(ranks, axis)[rank].contiguous()
        state = {
            "w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", part, (axis, rank, ranks)),
            "seen": dist_checkpointing.ShardedTensor.from_rank_offsets("seen", torch.tensor([seed]), replica_id=rank),
            "iteration": seed,
        }
        dist_checkpointing.save(state, folder / f"iter_{seed:07d}", (backend, 1))


def test_twenty_bf16_checkpoints_at_mixed_layouts_and_backends(tmp_path):
    side = 3072 if THOROUGH else 96
    for first, ranks in enumerate((1, 2, 3, 4)):
        shardbook.launch(save_members, ranks, tmp_path, range(first, 20, 4), side)
    report = shardbook.average(checkpoint_dir=tmp_path, name_prefix="gpt", max_memory="256MiB" if THOROUGH else 1 << 19)
    found = read(tmp_path / "gpt-averaged")
    mean = sum(member(seed, side).double() for seed in range(20)) / 20
    steps_off = (found["w"].view(torch.int16).int() - mean.bfloat16().view(torch.int16).int()).abs()
    print(f"{int(steps_off.count_nonzero())} of {mean.numel()} values differ from torch's rounding of the mean")
    assert steps_off.max() <= 1 and steps_off.count_nonzero() <= 1e-4 * mean.numel()
    assert found["seen"].tolist() == [19] and shardbook.open(report.output).common == {"iteration": 19}
    assert report.copied == ("1 integer or boolean tensor (seen)", "common state")


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_the_newest_inputs_format_is_written_with_the_sources_recorded(tmp_path, format):
    paths = [write(tmp_path / "step_9", weights(1), format), write(tmp_path / "step_3", weights(2), "safetensors")]
    before = snapshot(tmp_path)
    report = shardbook.average(paths, tmp_path / "mean")
    result = shardbook.open(tmp_path / "mean")
    assert (result.format, report.format, report.newest) == (format, format, str(paths[0]))
    assert [(each["path"], each["weight"]) for each in result.notes["average"]] == [(str(each), 0.5) for each in paths]
    for name, tensor in read(tmp_path / "mean").items():
        assert same_bits(tensor, ((weights(1)[name].double() + weights(2)[name].double()) / 2).float())
    assert shardbook.verify(tmp_path / "mean").unchecked == ()
    assert before.items() <= snapshot(tmp_path).items()


def test_without_steps_the_last_one_named_is_the_newest(tmp_path):
    a = write(tmp_path / "a", {"w": torch.tensor(1.0), "n": torch.tensor([True])}, "zarr")
    b = write(tmp_path / "b", {"w": torch.tensor(2.0).bfloat16(), "n": torch.tensor([False])})
    assert shardbook.average([b, a], tmp_path / "ba").format == "zarr"
    assert "dtype" in shardbook.average([a, b], tmp_path / "ab").notes[0]
    assert read(tmp_path / "ab") == {"w": 1.5, "n": False} and read(tmp_path / "ab")["w"].dtype == torch.bfloat16


def test_odd_tensors_and_ties(tmp_path):
    def state(value):
        tied = torch.full((3,), value)
        return {"in": tied, "out": tied, "empty": torch.zeros(0, 2), "complex": torch.tensor([value * (1 + 2j)])}

    shardbook.average([write(tmp_path / f"{value}", state(value), "ckpt") for value in (1.0, 2.0)], tmp_path / "mean")
    found = torch.load(tmp_path / "mean")["state_dict"]
    assert all(same_bits(found[name], tensor) for name, tensor in state(1.5).items())
    assert found["in"].data_ptr() == found["out"].data_ptr()


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ((), "gpt-averaged", (8 + 16 + 32 + 64) / 4),
        (("--steps", 6, 2), "gpt-6_2-averaged", 12),
        (("--steps=2,60", "--weights", 3, "1e0"), "gpt-2_60-averaged", 22),
        (("--last", 2), "gpt-averaged", 48),
        (("--last", 2, "--decay", 0.6), "gpt-averaged", (0.6 * 32 + 64) / 1.6),
        (("--weights", 0, 0, "1e308", "1e308"), "gpt-averaged", 48),
    ],
)
def test_nemos_command_line(tmp_path, capsys, flags, name, expected):
    names = "megatron_gpt--val_loss=4.53-step={}-consumed_samples=6.0"
    constants(tmp_path, {2: 8, 6: 16, 16: 32, 60: 64}, names)
    skipped = [
        each for ending in ("-last", "-EMA", "-averaged") for each in constants(tmp_path, {60: 1e6}, names + ending)
    ]
    marked, unmarked = constants(tmp_path, {70: 1e6, 80: 1e6}, names)
    (tmp_path / f"{marked.name}-unfinished").touch()
    (unmarked / "metadata.json").unlink()
    status, out, _ = command(capsys, "average", "--name_prefix", "gpt", *flags, "--checkpoint_dir", tmp_path, "--json")
    assert status == 0 and read(tmp_path / name)["w"].tolist() == [expected] * 2
    if not flags:
        assert set(json.loads(out)["skipped"]) == {each.name for each in (*skipped, marked, unmarked)}
        assert [source["step"] for source in json.loads(out)["sources"]] == [2, 6, 16, 60]


def test_decay_follows_age_and_not_the_order_named(tmp_path, capsys):
    paths = constants(tmp_path, {30: 7, 10: 28, 20: 14})
    assert command(capsys, "average", *paths, "--decay", 0.5, "-o", tmp_path / "decayed")[0] == 0
    assert command(capsys, "average", "--weights", 4, 1, 2, *paths, "-o", tmp_path / "weighed")[0] == 0
    assert read(tmp_path / "decayed")["w"].tolist() == read(tmp_path / "weighed")["w"].tolist() == [12, 12]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--steps", 1, 3), "no usable checkpoint of step 3: its steps are 1, 2"),
        (("--steps", 4), "a -last copy"),
        (("--steps", 1, 1), "each step once"),
        (("--last", 3), "Cannot average 3 checkpoints"),
        (("--last", 0), "1 or more"),
        (("--last", 1, "--steps", 1), "either --steps or --last"),
        (("--weights", 1), "2 inputs but 1 weight"),
        (("--weights", 1, -1), "not negative"),
        (("--weights", 0, 0), "not all zero"),
        (("--weights", 1, 1, "--decay", 0.5), "either --weights or --decay"),
        (("--decay", "nan"), "at most 1"),
        (("--to", "qnemo"), "Choose from"),
        (("extra",), "Give either"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, capsys, flags, message):
    constants(tmp_path, {1: 1, 2: 2, "4-last": 4}, "step={}")
    before = sorted(tmp_path.iterdir())
    status, _, err = command(capsys, "average", "--checkpoint_dir", tmp_path, "--name_prefix", "gpt", *flags)
    assert status == 2 and message in err and sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, "has w, which .*step_1 lacks"),
        ({"w": torch.ones(2, 2), "extra": torch.ones(1)}, "has extra, which .*step_2 lacks"),
        ({"w": torch.ones(4)}, r"'w' is float32 \[4\] in .*step_1"),
        ({"w": torch.ones(2, 2, dtype=torch.int64)}, "'w' is int64"),
        ({"w": torch.tensor([[1, 1], [float("nan"), 1]])}, r"'w' in .*step_1 holds NaN or Inf at index \[1, 0\]"),
        ({"w": torch.full((2, 2), -float("inf"))}, "NaN or Inf"),
        ({"w": torch.full((2, 2), 1e300, dtype=torch.float64)}, "too large"),
        ({"w": torch.ones(2, 2).to(torch.float8_e4m3fn)}, "quantized"),
        ({"w": torch.ones(2, 2), "q.weight": torch.ones(2, 2, dtype=torch.int8)}, "quantized"),
    ],
)
def test_bad_inputs_leave_no_output(tmp_path, other, message):
    fine = {"a": torch.ones(1)}
    paths = [write(tmp_path / "step_1", fine | other), write(tmp_path / "step_2", fine | {"w": torch.ones(2, 2)})]
    with pytest.raises(CheckpointError, match=message):
        shardbook.average(paths, tmp_path / "mean")
    assert sorted(tmp_path.iterdir()) == paths


def test_a_qnemo_and_a_corrupt_input_are_refused(tmp_path):
    qnemo = stored(case("nemo", "qnemo_int4_awq_tp2"))
    with pytest.raises(CheckpointError, match="quantized"):
        shardbook.average([qnemo, qnemo], tmp_path / "mean")
    paths = [write(tmp_path / f"step_{seed}", weights(seed)) for seed in (1, 2)]
    flip(*find(paths[0], weights(1)["second.weight"]))
    with pytest.raises(CheckpointError, match=r"step_1.* is corrupt"):
        shardbook.average(paths, tmp_path / "mean")
    assert sorted(tmp_path.iterdir()) == paths


def test_outputs_are_replaced_only_on_request_and_inputs_never(tmp_path):
    paths = constants(tmp_path, {1: 1, 2: 3})
    shardbook.average(paths[:1], tmp_path / "mean")
    with pytest.raises(CheckpointError, match="already exists"):
        shardbook.average(paths, tmp_path / "mean")
    with pytest.raises(CheckpointError, match="would replace the input"):
        shardbook.average(paths, paths[0], overwrite=True)
    shardbook.average(paths, tmp_path / "mean", overwrite=True)
    assert read(tmp_path / "mean")["w"].tolist() == [2, 2]


def test_optimizer_and_extra_state_come_from_the_newest(tmp_path):
    def save(step):
        value = torch.full((2,), float(step))
        tensors = {"w": value, "optimizer.state.fp32_param.w": value + 10, "norm._extra_state": value + 20}
        common = {"iteration": step, "optimizer": {"param_groups": [{"lr": step}]}}
        return write(
            tmp_path / f"saved{'xy'[step // 2]}", tensors, objects={"a._extra_state/shard_0_1": step}, common=common
        )

    paths = [save(3), save(1)]
    with pytest.warns(CheckpointWarning, match="master weights .* would undo the average"):
        report = shardbook.average(paths, tmp_path / "kept")
    assert report.copied == ("_extra_state", "common state", "optimizer state")
    assert [each[0] for each in map(read(report.output).get, ("w", "optimizer.state.fp32_param.w"))] == [2, 13]
    report = shardbook.average(paths, tmp_path / "dropped", no_optimizer=True)
    result = shardbook.open(report.output)
    assert {name: each[0] for name, each in read(report.output).items()} == {"w": 2, "norm._extra_state": 23}
    assert (result.common, dict(result.objects)) == ({"iteration": 3}, {"a._extra_state/shard_0_1": 3})
    assert "optimizer state was left out" in str(report)


@pytest.mark.filterwarnings("ignore::shardbook.errors.CheckpointWarning")
def test_a_real_lightning_run(tmp_path):
    run = copy(stored(case("nemo", "ckpt_run")), tmp_path)
    report = shardbook.average(checkpoint_dir=run, name_prefix="megatron_gpt")
    assert report.output == str(run / "megatron_gpt-averaged")
    files = [each for each in (case("nemo", "ckpt_run") / "expected_by_file").iterdir() if "-last" not in each.name]
    states, found = [safetensors.torch.load_file(each) for each in files], read(report.output)
    for name, tensor in states[0].items():
        if tensor.is_floating_point():
            assert same_bits(found[name], (sum(state[name].double() for state in states) / 3).to(tensor.dtype))


@pytest.mark.filterwarnings("ignore::shardbook.errors.CheckpointWarning")
@pytest.mark.parametrize(
    "path",
    [stored(case("deepspeed", "zero1_ws2_fp32")), stored(case("megatron", "torch213_dcp_fsdp2_uneven"))],
    ids=["zero", "dcp"],
)
def test_formats_that_we_do_not_write_become_torch_dist(tmp_path, path):
    assert shardbook.average([path, path], tmp_path / "mean").format == "torch_dist"
    found = read(tmp_path / "mean")
    assert all(same_bits(found[name], tensor) for name, tensor in read(path).items())


@pytest.mark.filterwarnings("ignore::shardbook.errors.CheckpointWarning")
@pytest.mark.parametrize("newest", ["hf", "per-rank", "sharded"])
def test_formats_with_different_names(tmp_path, newest):
    original = safetensors.torch.load_file(GPT / "hf_weights.safetensors")
    shardbook.convert(stored(GPT), tmp_path / "one", to="hf")
    inputs = {"sharded": stored(GPT), "hf": tmp_path / "four", "per-rank": tmp_path / "per-rank.nemo"}
    for factor, name in ((4, "four"), (-2, "minus-two")):
        (tmp_path / name).mkdir()
        shutil.copy(tmp_path / "one" / "config.json", tmp_path / name)
        scaled = {key: factor * tensor for key, tensor in original.items()}
        safetensors.torch.save_file(scaled, tmp_path / name / "model.safetensors")
    shardbook.convert(tmp_path / "minus-two", inputs["per-rank"], to="nemo", tp=2, pp=2)
    paths = [path for name, path in inputs.items() if name != newest] + [inputs[newest]]
    shardbook.average(paths, tmp_path / "mean")
    assert read(tmp_path / "mean").keys() == read(inputs[newest]).keys()
    shardbook.convert(tmp_path / "mean", tmp_path / "back", to="hf")
    found = read(tmp_path / "back")
    assert found.keys() == original.keys() and all(torch.equal(found[name], original[name]) for name in original)


def test_ranks_give_the_same_average_and_fail_together(tmp_path):
    def average_together(run):
        shardbook.average(checkpoint_dir=run, name_prefix="together", steps=[1, 2], team=Team.current())
        try:
            shardbook.average(checkpoint_dir=run, name_prefix="failed", team=Team.current())
        except CheckpointError as error:
            return str(error)

    for seed in (1, 2):
        write(tmp_path / f"step_{seed}", weights(seed))
    write(tmp_path / "step_3", weights() | {"first.bias": torch.full((12,), float("nan"))})
    assert all("NaN" in message for message in shardbook.launch(average_together, 3, tmp_path))
    alone = shardbook.average(checkpoint_dir=tmp_path, name_prefix="alone", steps=[1, 2])
    assert shardbook.diff(alone.output, tmp_path / "together-1_2-averaged").equal
    assert len(list((tmp_path / "together-1_2-averaged").glob("*.distcp"))) == 3
    assert not list(tmp_path.glob("*failed*"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_short_way_for_two_inputs_gives_the_same_bits(dtype, tmp_path):
    """Every finite value meets 16 others. An input with no weight makes the same mean take the long way."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()].repeat(16)
    others = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    for name, each in (("a", values), ("b", others), ("c", values)):
        torch.save({"weight": each}, tmp_path / name)
    shardbook.average([tmp_path / name for name in "ab"], tmp_path / "short")
    shardbook.average([tmp_path / name for name in "abc"], tmp_path / "long", weights=[1, 1, 0])
    short, long = (shardbook.open(tmp_path / name).tensors["weight"].read() for name in ("short", "long"))
    assert torch.equal(short, long)
