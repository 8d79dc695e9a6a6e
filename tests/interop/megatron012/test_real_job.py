"""A job that keeps megatron-core 0.12.3's own wrappers and strategies, and calls Shardbook with them."""

from real_job_checks import check_an_index_with_a_table_loads, check_gpt_passes_both_ways
from real_megatron import megatron


def test_a_swiglu_gptmodel_passes_both_ways_bit_for_bit(tmp_path):
    check_gpt_passes_both_ways("megatron012", tmp_path, save_tp=2, load_tp=1)


def save_and_load_with_zarr_strategies(path):
    import torch
    from megatron.core.dist_checkpointing import mapping
    from megatron.core.dist_checkpointing.strategies import common, tensorstore, zarr

    from shardbook import dist_checkpointing

    def state(values):
        return {"w": mapping.ShardedTensor.from_rank_offsets_flat("w", values, (2, 2), flattened_range=slice(0, 4))}

    savers = zarr.ZarrSaveShardedStrategy("zarr", 1), common.TorchCommonSaveStrategy("torch", 1)
    dist_checkpointing.save(state(torch.arange(4.0)), path, *savers)
    return [
        dist_checkpointing.load(state(torch.zeros(4)), path, loader, common.TorchCommonLoadStrategy())["w"].tolist()
        for loader in (zarr.ZarrLoadShardedStrategy(), tensorstore.TensorStoreLoadShardedStrategy())
    ]


def test_its_zarr_and_common_strategies_pick_ours(tmp_path):
    (loaded,) = megatron("megatron012").run_with_shardbook(save_and_load_with_zarr_strategies, 1, str(tmp_path))
    assert loaded == [[0, 1, 2, 3]] * 2
    assert (tmp_path / "w" / ".zarray").is_file()


def test_it_passes_over_the_table_after_a_large_index(tmp_path):
    check_an_index_with_a_table_loads("megatron012", tmp_path / "saved")
