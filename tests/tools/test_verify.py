import hashlib
import json
import os
import pickle
import tarfile
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import shardbook
from corpus import case, cases
from damage import WRITTEN_FORMATS, command, copy, cut, files_of, find, flip, snapshot, stored, weights, write
from shardbook import dist_checkpointing
from shardbook.storage.local import LocalFile
from shardbook.team import Team
from shardbook.tools.scanning import finite_and_zero

ALL_CASES = [each for family in ("megatron", "nemo", "deepspeed") for each in cases(family) if "_run" not in each.name]


@pytest.mark.parametrize("folder", ALL_CASES, ids=lambda each: each.name)
def test_what_the_real_tools_wrote_passes(folder):
    report = shardbook.verify(stored(folder))
    assert report.errors == ()
    has_no_checksums = any(word in folder.name for word in ("zarr", "qnemo"))
    assert ("Content not checked" in str(report)) == has_no_checksums
    assert shardbook.verify(stored(folder), quick=True).ok


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_what_we_write_is_checked_in_full(tmp_path, format):
    path = write(tmp_path / "saved", weights(), format)
    report = shardbook.verify(path)
    assert (report.ok, report.unchecked, report.warnings, report.tensors) == (True, (), (), 3)
    assert str(report).endswith("OK: every checksum matches.")


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_a_flipped_bit_names_the_file_and_the_tensor(tmp_path, capsys, format):
    path = write(tmp_path / "saved", weights(), format)
    file, offset = find(path, weights()["second.weight"])
    flip(file, offset + 100)
    before = snapshot(path)
    status, out, _ = command(capsys, "verify", path, "--json")
    (error,) = json.loads(out)["errors"]
    assert status == 1 and str(file) in error and "second.weight" in error
    assert shardbook.verify(path, quick=True).ok
    assert snapshot(path) == before


@pytest.mark.parametrize("format", ["torch_dist", "zarr", "hf"])
def test_any_file_cut_or_removed_is_damage(tmp_path, format):
    path = write(tmp_path / "saved", weights(), format, objects={"rng/shard_0_1": [1]} if format != "hf" else None)
    for file, data in snapshot(path).items():
        cut(file)
        assert not shardbook.verify(path, quick=True).ok, file
        file.unlink()
        report = shardbook.verify(path)
        assert report.unchecked if file.name == "shardbook.json" else not report.ok, file
        file.write_bytes(data)


def save_rows(path, backend="torch_dist", spoil=None):
    rank = torch.distributed.get_rank()
    shards = {name: (torch.arange(32.0) + 1 + 32 * rank + 1000 * index).view(4, 8) for index, name in enumerate("ab")}
    if spoil is not None and rank == 1:
        shards["b"][spoil[0]] = spoil[1]
    state = {k: dist_checkpointing.ShardedTensor.from_rank_offsets(k, v, (0, rank, 2)) for k, v in shards.items()}
    dist_checkpointing.save(state, path, (backend, 1))


def test_one_shard_cut_and_another_flipped_are_both_named(tmp_path, capsys):
    shardbook.launch(save_rows, 2, tmp_path / "saved")
    flipped, offset = find(tmp_path / "saved", torch.arange(1001.0, 1033))
    flip(flipped, offset)
    short, _ = find(tmp_path / "saved", torch.arange(33.0, 65))
    cut(short, 0.1)
    status, out, _ = command(capsys, "verify", tmp_path / "saved")
    assert status == 1
    assert f"{flipped} is corrupt: the data of 'b'" in out
    assert any(f"{short} is cut short" in line and "'a'" in line for line in out.splitlines())


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_value_that_is_not_finite_is_located(tmp_path, value):
    shardbook.launch(save_rows, 2, tmp_path / "saved", "zarr", ((2, 5), value))
    assert shardbook.verify(tmp_path / "saved").errors == (
        f"'b' in {tmp_path}/saved/b/1.0 holds NaN or Inf, first at index [6, 5].",
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_test_on_bits_agrees_with_torch(dtype):
    patterns = torch.arange(256 if dtype.itemsize == 1 else 65536).to(
        torch.uint8 if dtype.itemsize == 1 else torch.int16
    )
    values = patterns.view(dtype)
    finite = values.float().isfinite()
    assert finite_and_zero(patterns[finite].view(dtype)) == (True, False)
    some = patterns[finite][::999]
    assert not any(finite_and_zero(torch.cat([some, each[None]]).view(dtype))[0] for each in patterns[~finite])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
def test_the_largest_finite_values_pass(dtype):
    largest = torch.finfo(dtype).max
    assert finite_and_zero(torch.tensor([largest, -largest], dtype=dtype)) == (True, False)
    for value in ("inf", "-inf", "nan"):
        assert not finite_and_zero(torch.tensor([-1, float(value), 1], dtype=dtype))[0]


@pytest.mark.parametrize("quick", [False, True])
def test_every_gap_and_overlap_is_named(tmp_path, quick):
    rows = {
        key: [
            dist_checkpointing.ShardedTensor(key, torch.ones(2), torch.float32, (2,), (10,), (start,), None)
            for start in starts
        ]
        for key, starts in {"a": (0, 4, 5), "b": (0, 2, 4, 6)}.items()
    }
    with pytest.raises(shardbook.CheckpointError, match=r"Overlap in 'a': the region \[5:6\].* Gap in 'a'.*\[2:4\]"):
        dist_checkpointing.save(rows, tmp_path)
    dist_checkpointing.save(rows, tmp_path, validate_access_integrity=False)
    assert shardbook.verify(tmp_path, quick=quick).errors == (
        f"The region [2:4] of 'a' in {tmp_path} is not stored, and the same goes for [7:10]. "
        f"The region [5:6] of 'a' in {tmp_path} is stored more than once.",
        f"The region [8:10] of 'b' in {tmp_path} is not stored.",
    )


def test_a_missing_zarr_chunk_is_an_error_and_a_zeroed_one_a_warning(tmp_path):
    path = copy(stored(case("megatron", "mcore008_zarr_gpt_tp2_pp2_prefixed")), tmp_path)
    assert not shardbook.verify(path).warnings[:-1]
    chunk = path / "model.decoder.layers.mlp.linear_fc2.weight" / "1.0.1"
    chunk.write_bytes(bytes(chunk.stat().st_size))
    report = shardbook.verify(path)
    assert report.ok and any(str(chunk) in each and "all zeros" in each for each in report.warnings)
    chunk.unlink()
    assert any(f"{chunk} is missing" in error for error in shardbook.verify(path).errors)


def test_a_zeroed_slice_inside_a_second_moment_is_a_warning(tmp_path):
    moment = torch.full((6, 8), 1e-8)
    moment[0, 0] = 0
    moment.view(-1)[19:31] = 0
    names = ["optimizer.state.exp_avg_sq.mlp.weight", "optimizer.state.exp_avg_sq.word_embeddings.weight", "bias"]
    report = shardbook.verify(write(tmp_path / "saved", {name: moment.clone() for name in names}, "zarr"))
    (warning,) = report.warnings
    assert report.ok and names[0] in warning and "a run of zeros from index [2, 3]" in warning


def test_a_matrix_of_zeros_is_a_warning_and_a_bias_is_not(tmp_path):
    report = shardbook.verify(write(tmp_path / "saved", {"weight": torch.zeros(4, 4), "bias": torch.zeros(16)}))
    assert report.warnings == ("Nothing but zeros in 1 tensor: weight.",)


def test_files_without_checksums_say_so(tmp_path):
    safetensors.torch.save_file(weights(), tmp_path / "a.safetensors")
    torch.save(weights(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights(), tmp_path / "fast.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    for file in files_of(tmp_path):
        report = shardbook.verify(file)
        assert report.ok and "Content not checked in 3 tensors" in report.unchecked[0]
        assert str(report).endswith("OK, as far as it could be checked.")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_metadata_that_nothing_covers_is_named(tmp_path):
    dcp.save(weights(), checkpoint_id=tmp_path / "saved")
    assert shardbook.verify(tmp_path / "saved").unchecked == ("No checksum covers 1 file: .metadata.",)


def test_megatrons_integrity_file_is_checked(tmp_path):
    path = copy(stored(case("megatron", "mcore019_torch_dist_mixed")), tmp_path)
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files_of(path)}
    digests.pop("integrity.json", None)
    (path / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": digests}))
    assert shardbook.verify(path).unchecked == ()
    with open(path / "metadata.json", "a") as file:
        file.write("\n")
    (error,) = shardbook.verify(path).errors
    assert "metadata.json is corrupt" in error and "SHA-256" in error
    (path / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": {"../secret": "00"}}))
    assert "points outside" in shardbook.verify(path).errors[0]


def test_a_missing_artifact_is_an_error(tmp_path):
    with tarfile.open(stored(case("nemo", "nemo_tokenizer"))) as old, tarfile.open(tmp_path / "a.nemo", "w") as new:
        for member in old:
            if "tokenizer" not in member.name:
                new.addfile(member, old.extractfile(member))
    assert any("artifact" in error and "tokenizer" in error for error in shardbook.verify(tmp_path / "a.nemo").errors)


def test_a_foreign_call_is_named_even_when_its_result_is_discarded(tmp_path):
    torch.save(weights(), tmp_path / "clean.pt")
    call = f"cos\nmkdir\n(V{tmp_path}/ran\ntR0".encode()
    with zipfile.ZipFile(tmp_path / "clean.pt") as old, zipfile.ZipFile(tmp_path / "bad.pt", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, data[:-1] + call + pickle.STOP if name.endswith("data.pkl") else data)
    assert shardbook.verify(tmp_path / "clean.pt").foreign_classes == ()
    assert shardbook.verify(tmp_path / "bad.pt").foreign_classes == ("os.mkdir",)
    assert not (tmp_path / "ran").exists()


def test_copies_that_no_tensor_reads_are_checked_too(tmp_path):
    path = copy(stored(case("deepspeed", "zero1_ws2_fp32")), tmp_path)
    (file,) = path.rglob("mp_rank_00_model_states.pt")
    largest = max(torch.load(file, weights_only=False)["module"].values(), key=torch.numel)
    flip(*find(file, largest))
    assert [str(file) in error for error in shardbook.verify(path).errors] == [True]


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_each_byte_is_read_about_once(tmp_path, monkeypatch, format):
    path = write(tmp_path / "saved", {name: torch.ones(1 << 19) for name in "ab"}, format)
    amounts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: amounts.append(preadv(*args)) or amounts[-1])
    seen = []
    assert shardbook.verify(path, progress=lambda done, total: seen.append((done, total))).ok
    assert 4 << 20 <= sum(amounts) < 1.1 * (4 << 20)
    assert seen[-1] == (4 << 20, 4 << 20)


def test_ranks_share_the_work_and_report_what_one_would(tmp_path):
    def verify_together(paths):
        amounts, read_into = [], LocalFile.read_into
        LocalFile.read_into = lambda self, *args: amounts.append(len(args[-1])) or read_into(self, *args)
        shardbook.verify(paths[0], team=Team.current())
        return sum(amounts), [shardbook.verify(path, team=Team.current()) for path in paths]

    whole = write(tmp_path / "whole", {name: torch.ones(1 << 18) for name in "abcdef"})
    zero = copy(stored(case("deepspeed", "zero3_ws3_bf16_subgroups")), tmp_path / "zero")
    flipped = copy(zero, tmp_path / "flipped")
    expected = safetensors.torch.load_file(case("deepspeed", "zero3_ws3_bf16_subgroups") / "expected.safetensors")
    flip(*find(flipped, max(expected.values(), key=torch.numel).flatten()[:4]))
    paths = [whole, zero, flipped, write(tmp_path / "cut", weights(), "safetensors")]
    cut(paths[-1])
    alone = [shardbook.verify(path) for path in paths]
    assert [report.ok for report in alone] == [True, True, False, False]
    for amount, reports in shardbook.launch(verify_together, 3, paths):
        assert amount < 2.2 * (1 << 20)
        assert reports == alone


def test_what_is_no_checkpoint_is_bad_input(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("hello")
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "absent"):
        status, out, err = command(capsys, "verify", path)
        assert (status, out) == (2, "") and err.startswith("error: ")


def test_a_name_cannot_drive_the_terminal(tmp_path, capsys):
    path = write(tmp_path / "saved", {"a\x1b[2J\nOK": torch.tensor([float("nan")])}, "safetensors")
    status, out, _ = command(capsys, "verify", path)
    assert status == 1 and r"a\x1b[2J\nOK" in out and "\x1b" not in out
