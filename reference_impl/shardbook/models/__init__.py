"""What the tensors mean: the names, layouts and settings of models in Megatron and in Hugging Face."""

from shardbook.models.families import FAMILIES, GPT2, LLAMA, MISTRAL, MIXTRAL, QWEN2
from shardbook.models.table import Family, Field, Weight

__all__ = ["FAMILIES", "GPT2", "LLAMA", "MISTRAL", "MIXTRAL", "QWEN2", "Family", "Field", "Weight"]
