import pytest

from shardbook import CheckpointError
from shardbook.samples import sample


def test_an_unpacked_download_is_found_from_a_subfolder(tmp_path, monkeypatch):
    (tmp_path / "samples/megatron").mkdir(parents=True)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    assert sample("megatron") == tmp_path / "samples/megatron"


def test_a_missing_sample_says_where_to_get_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="'megatron/none' was not found.*samples.tar.gz"):
        sample("megatron/none")
