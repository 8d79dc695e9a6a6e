"""Distributed checkpoints: Megatron's torch_dist and zarr backends, and PyTorch's own (DCP)."""
