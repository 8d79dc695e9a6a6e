"""How shards and common state get to and from the disk, under Megatron Core's module paths and names."""
