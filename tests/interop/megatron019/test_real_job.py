"""A job that keeps megatron-core 0.19.2's own wrappers, strategies and queue, and calls Shardbook with them."""

import pytest

import shardbook
from real_job_checks import check_an_index_with_a_table_loads, check_gpt_passes_both_ways, run


def test_a_swiglu_gptmodel_passes_both_ways_bit_for_bit(tmp_path):
    check_gpt_passes_both_ways("megatron019", tmp_path, save_tp=2, load_tp=1)


@pytest.mark.parametrize(("library", "queue"), [("shardbook", "megatron"), ("megatron", "shardbook")])
def test_each_queue_takes_the_other_s_request(tmp_path, library, queue):
    for finalized, warnings in run("megatron019", "save_through_queue", 2, str(tmp_path), library, queue):
        assert finalized == [True]
        assert len(warnings) == (queue == "megatron")
    assert shardbook.open(tmp_path).tensors["w"].read().tolist() == [[1, 1, 1], [2, 2, 2]]


def test_it_passes_over_the_table_after_a_large_index(tmp_path):
    check_an_index_with_a_table_loads("megatron019", tmp_path / "saved")
