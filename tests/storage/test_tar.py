import gzip
import io
import random
import subprocess
import tarfile

import pytest

from shardbook import limits
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.storage import gzip as seekable_gzip
from shardbook.storage.location import MemoryFile, locate
from shardbook.storage.manifest import Manifest
from shardbook.storage.sink import Digest
from shardbook.storage.tar import as_folder, tar_output

FILES = {"a.txt": b"hello", "empty": b"", "deep/" + "é" * 90 + "/b.bin": random.Random(0).randbytes(70_000)}


def pack(path, files, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("prefix", ["", "./"])
def test_reads_what_tarfile_packed(tmp_path, mode, format, prefix):
    top = as_folder(locate(pack(tmp_path / "x", {prefix + name: FILES[name] for name in FILES}, mode, format=format)))
    assert top.names() == ["a.txt", "deep", "empty"]
    assert (top / "deep").is_dir() and not (top / "nothing").exists()
    assert {name: (top / name).file().read_bytes() for name in FILES} == FILES


@pytest.mark.parametrize("compress", [False, True])
def test_tarfile_and_tar_read_what_we_stream(tmp_path, compress):
    target, header = locate(tmp_path / "x"), random.Random(1).randbytes(150_000)
    with target.create() as sink, tar_output(sink, target, {"note": 1}, compress) as output:
        for name, data in FILES.items():
            output.write_bytes(name, data)
        with output.create("patched") as member:
            member.write(b"before" * 100)
            room = member.reserve(len(header))
            member.write(b"before" * 100)
            member.fill(room, header)
    expected = {**FILES, "patched": b"before" * 100 + header + b"before" * 100}
    with tarfile.open(target, "r|gz" if compress else "r|") as archive:
        found = {member.name[2:]: archive.extractfile(member).read() for member in archive if member.isfile()}
    assert found.pop("shardbook.json") and found == expected
    assert (
        subprocess.run(["tar", "xOf", target, "./patched"], capture_output=True, check=True).stdout == found["patched"]
    )
    assert Manifest.read(as_folder(target)) == Manifest({name: Digest.of(found[name]) for name in found}, {"note": 1})
    assert sink.digest == Digest.of(target.path.read_bytes())


def test_gzip_reads_at_any_offset_with_few_bookmarks(monkeypatch):
    monkeypatch.setattr(seekable_gzip, "_MOST_BOOKMARKS", 3)
    rng = random.Random(2)
    data = b"".join(rng.randbytes(50_000) + bytes(200_000) for _ in range(24))
    file = seekable_gzip.GzipFile(
        MemoryFile("x", gzip.compress(data[:999], 1) + gzip.compress(data[999:], 1) + bytes(9))
    )
    assert file.size == len(data) and len(file._bookmarks) <= 3
    for _ in range(30):
        start = rng.randrange(len(data))
        length = min(rng.choice([0, 1, 5000, 600_000]), len(data) - start)
        assert file.read_bytes(start, length) == data[start : start + length]


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x"])
def test_refuses_names_that_point_outside(tmp_path, name):
    with pytest.raises(CheckpointError, match="points outside"):
        as_folder(locate(pack(tmp_path / "x", {name: b""})))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE])
def test_refuses_links_and_devices(tmp_path, kind):
    with tarfile.open(tmp_path / "x", "w") as archive:
        member = tarfile.TarInfo("odd")
        member.type, member.linkname = kind, "../elsewhere"
        archive.addfile(member)
    with pytest.raises(CheckpointError, match="'odd'.*refused"):
        as_folder(locate(tmp_path / "x"))


def test_hard_links_and_appended_members_read_as_tar_extracts_them(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "b").hardlink_to(tmp_path / "a")
    subprocess.run(["tar", "cf", "x", "a", "b"], cwd=tmp_path, check=True)
    location = locate(tmp_path / "x")
    assert (as_folder(location) / "a").file().read_bytes() == b"old"
    pack(tmp_path / "x", {"a": b"new"}, "a")
    assert [child.file().read_bytes() for child in as_folder(location).children()] == [b"new", b"old"]


@pytest.mark.parametrize(("mode", "length"), [("w", 1024), ("w", 1100), ("w", 40_000), ("w:gz", 40_000)])
def test_a_cut_archive_is_named_as_such(tmp_path, mode, length):
    path = pack(tmp_path / "x", FILES, mode)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DamagedCheckpointError, match="cut short"):
        as_folder(locate(path))


def test_a_damaged_header_is_not_taken_for_the_end(tmp_path):
    data = bytearray(pack(tmp_path / "x", FILES).read_bytes())
    data[1024] ^= 1
    (tmp_path / "x").write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match="bad checksum"):
        as_folder(locate(tmp_path / "x"))


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TAR_MEMBERS", 2)
    with pytest.raises(CheckpointError, match="members.*past the limit"):
        as_folder(locate(pack(tmp_path / "x", FILES)))
    monkeypatch.setattr(seekable_gzip, "_ALWAYS_ALLOWED_BYTES", 1 << 20)
    with pytest.raises(CheckpointError, match="unpacked size.*past the limit"):
        as_folder(locate(pack(tmp_path / "x", {"zeros": bytes(16 << 20)}, "w:gz")))
