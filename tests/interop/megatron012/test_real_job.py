"""A job that keeps megatron-core 0.12.3's own wrappers and strategies, and calls Shardbook with them."""

from real_job_checks import check_gpt_passes_both_ways


def test_a_swiglu_gptmodel_passes_both_ways_bit_for_bit(tmp_path):
    check_gpt_passes_both_ways("megatron012", tmp_path, save_tp=2, load_tp=1)
